// Finds the ports to use, or says why there are none.
#pragma once

#include <vector>

#include "kvferry/config.hpp"
#include "transport/verbs/device.hpp"

namespace kvferry::verbs {

/// At least one: in the order of `config.devices`, or else by name. Throws Error.
std::vector<Port> open_ports(const Api& api, const VerbsConfig& config);

}  // namespace kvferry::verbs
