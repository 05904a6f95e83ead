#pragma once

#include <memory>

#include "kvferry/config.hpp"
#include "support/counters.hpp"
#include "transport/lane.hpp"

namespace kvferry::verbs {

struct Api;

/// Loads libibverbs and opens the ports that `config` allows. `counters` must outlive the lanes' work.
/// Throws Error: `unavailable`, with the cause, if no port is usable, and `invalid_argument` for a bad
/// setting.
std::unique_ptr<Fabric> open_fabric(const VerbsConfig& config, Counters& counters);
/// The same through a given function table.
std::unique_ptr<Fabric> open_fabric(const Api& api, const VerbsConfig& config, Counters& counters);

}  // namespace kvferry::verbs
