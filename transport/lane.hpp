// A lane moves a link's transfers one way or another. The link keeps the books.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "transport/reactor.hpp"
#include "transport/staging.hpp"
#include "transport/transfer.hpp"

namespace kvferry {

namespace cuda {
struct MemoryFacts;
}

/// A peer's write has ended on this side.
struct Arrival {
  TransferId transfer = 0;
  Mark mark{};
  std::uint64_t bytes = 0;
  Outcome outcome{};
};

/// What a lane tells its link. These may call back into any lane, so a lane calls them with no mutex held
/// and no Access entered. Holding a TryLock is fine.
class LaneHost {
 public:
  LaneHost() = default;
  LaneHost(const LaneHost&) = delete;
  LaneHost& operator=(const LaneHost&) = delete;
  virtual ~LaneHost() = default;

  /// The link answers the writer.
  virtual void on_arrival(Arrival arrival) = 0;
  /// One of our transfers has ended without needing the peer's word.
  virtual void on_ended(TransferId transfer, Outcome outcome) = 0;
  /// The lane is broken. Call it before letting go of any transfer that the failure cut short.
  virtual void on_failure(Outcome cause) = 0;
  /// Exactly once, after close(), when the lane holds no transfer. `fenced` says that nothing that the peer
  /// sent on it can still land.
  virtual void on_closed(bool fenced) = 0;
};

class Lane : public Task {
 public:
  /// Any thread. The lane lets go of the transfer when it no longer needs its memory: at once if it is
  /// closed, and soon after a Reactor::wake() if the transfer's access was revoked.
  virtual void submit(std::shared_ptr<Transfer> transfer) = 0;
  /// Any thread, any number of times. Starts the fence.
  virtual void close() = 0;
};

/// A lane whose writes land, and whose reads are served, without the peer's CPU. A write whose mark matters
/// raises on_arrival() at the peer, which answers it; every other transfer ends in on_ended().
///
/// The handshake calls the first five on its own thread, and may drop the lane before start().
class DirectLane : public Lane {
 public:
  /// What the peer passes to connect().
  [[nodiscard]] virtual std::string address() const = 0;
  /// Throws Error.
  virtual void connect(const std::string& peer_address) = 0;
  /// After connect(). Null if either end does not pack. `budget` lives until the lane has closed.
  virtual std::shared_ptr<Staging> staging(RingBudget& budget) = 0;
  /// Once both sides are connected, called until it is true, which shows that the path carries data. Does not
  /// block. Throws Error if it does not.
  virtual bool probe() = 0;
  /// From now on the reactor drives the lane. It keeps `host` until it has called on_closed(). Throws Error.
  virtual void start(Reactor& reactor, std::shared_ptr<LaneHost> host) = 0;
};

/// An engine's RDMA ports. Lanes and keys may outlive it.
class Fabric {
 public:
  Fabric() = default;
  Fabric(const Fabric&) = delete;
  Fabric& operator=(const Fabric&) = delete;
  virtual ~Fabric() = default;

  /// At least 1.
  [[nodiscard]] virtual std::size_t port_count() const = 0;
  /// Such as "mlx5_0:1".
  [[nodiscard]] virtual std::string port_name(std::size_t port) const = 0;
  /// Registers memory with every port. Any thread. Throws Error.
  virtual std::unique_ptr<FabricKeys> enroll(std::span<std::byte> bytes) = 0;
  /// The same for GPU memory. Null, with the cause logged, without GPUDirect.
  virtual std::unique_ptr<FabricKeys> enroll_gpu(std::span<std::byte> bytes,
                                                 const cuda::MemoryFacts& facts) = 0;
  /// To the GPU of the newest GPU region, if there has been one.
  [[nodiscard]] virtual std::optional<std::size_t> nearest_port() const = 0;
  /// Throws Error.
  virtual std::shared_ptr<DirectLane> make_lane(std::size_t port) = 0;
  /// Called on every tick of the progress thread, for the devices' own events. Does not block or throw.
  virtual void tick() = 0;
};

}  // namespace kvferry
