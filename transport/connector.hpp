// Makes connections: listens, dials, authenticates and agrees on a transport, on a thread of its own.
#pragma once

#include <functional>
#include <memory>
#include <string>

#include "support/address.hpp"
#include "support/secret.hpp"
#include "transport/link.hpp"
#include "transport/shm/ring_pipe.hpp"

namespace kvferry {

class Connector {
 public:
  struct Context {
    const EngineConfig& config;
    const Secret& secret;
    Counters& counters;
    shm::RingBudget& ring_budget;
    Fabric* fabric;
    std::string why_no_fabric;
    /// `origin` is the same when one engine dials again. False while its earlier link is still being fenced.
    std::function<bool(const std::string& origin)> retire;
    std::function<void(const std::string& origin, std::string peer, Connection)> accepted;
  };

  /// Binds the port. Throws Error.
  explicit Connector(Context context);
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;
  /// Handshakes under way are dropped, and their links left connecting.
  ~Connector();

  [[nodiscard]] const Address& address() const;
  /// Opens or closes `link`.
  void dial(Address address, std::shared_ptr<Link> link);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvferry
