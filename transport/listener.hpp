#pragma once

#include <string>

#include "kvferry/config.hpp"
#include "support/address.hpp"
#include "support/descriptor.hpp"

namespace kvferry {

struct Listener {
  Descriptor socket;
  int family = 0;
  Address bound{};  ///< TCP only.
};

/// Non-blocking and closed on exec. Throws Error.
Descriptor make_socket(int family);
/// Binds `config.listen`, or the first free one of `config.ports`. Throws Error.
Listener listen_on_tcp(const EngineConfig& config);
/// `name` starts with a NUL, so it leaves no file and is reachable only within the network namespace.
Listener listen_on_this_host(const std::string& name);

}  // namespace kvferry
