// The rings through which small pieces cross a direct lane's connection.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <tuple>

#include "transport/pipe.hpp"

namespace kvferry {

/// The bytes that an engine's rings may still take.
using RingBudget = std::atomic<std::int64_t>;

/// What a writer's NIC has to know of the ring that it writes.
struct RingAddress {
  std::uint64_t address = 0;
  std::uint32_t key = 0;
  static auto members(auto& self) { return std::tie(self.address, self.key); }
};

/// Each direction needs a ring at both ends, and starts with none. Any thread may call anything.
class Staging {
 public:
  Staging() = default;
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  virtual ~Staging() = default;

  /// Once. The pipe may be written only while there is an outgoing ring, which its rest() gives back. A queue
  /// pair does not show that its peer has gone, so `hung_up` has to.
  virtual std::unique_ptr<Pipe> make_pipe(std::function<bool()> hung_up) = 0;

  /// Whether the budget has a ring left.
  [[nodiscard]] virtual bool affordable() const = 0;
  /// Nothing if the budget is spent or no more memory can be registered. Throws Error if there is one.
  virtual std::optional<RingAddress> open_incoming() = 0;
  /// Throws Error if it holds unread bytes.
  virtual void close_incoming() = 0;
  /// False for the same reasons.
  virtual bool open_outgoing(RingAddress peer) = 0;
  [[nodiscard]] virtual bool has_outgoing() = 0;
};

}  // namespace kvferry
