// What every kind of handoff shares. Threads: any thread may call anything here, at the same time, except
// that an object must not be destroyed while it is in use.
#pragma once

#include <chrono>
#include <cstdint>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "kvferry/config.hpp"
#include "kvferry/export.hpp"
#include "kvferry/outcome.hpp"

namespace kvferry {

class Engine;
class ReceivingSide;
class SendingSide;

/// One handoff. The router gives the same id to both sides, and does not use it again.
using RoomId = std::uint64_t;
/// The receiver's own name for a list of items that succeed or fail together.
using RequestId = std::uint64_t;

/// A sending rank's place in its node, and where receivers look for it.
struct SenderConfig {
  std::string bootstrap{};  ///< The server's base URL.
  std::string node{};       ///< The same on all ranks of a node. Empty is the server's default node.
  std::uint32_t tp_size = 1;
  std::uint32_t tp_rank = 0;
  std::uint32_t dp_size = 1;
  std::uint32_t dp_rank = 0;  ///< This group serves the rooms with room % dp_size == dp_rank.
  std::string model{};        ///< Must equal the receiver's.
  std::uint32_t pp_size = 1;  ///< Embeddings come from one stage.
  std::uint32_t pp_rank = 0;
};

/// A room whose source memory is free again.
struct Concluded {
  RoomId room = 0;
  Outcome outcome{};
  Transport transport = Transport::automatic;  ///< `automatic` if no receiver was met.
};

/// The state of every staged request, in staging order. TP ranks reduce `codes` and `landed` by MIN.
struct Poll {
  static constexpr std::int32_t failed = 0;
  static constexpr std::int32_t receiving = 1;
  static constexpr std::int32_t complete = 2;
  /// In `landed`, for a failed KV request: nothing can write this rank's pages any more.
  static constexpr std::int32_t stopped = std::numeric_limits<std::int32_t>::max();
  /// Likewise: that could not be proved, and never will be.
  static constexpr std::int32_t unstoppable = stopped - 1;

  std::vector<RequestId> requests{};
  std::vector<std::int32_t> codes{};
  std::vector<std::int32_t> landed{};  ///< How many of the request's leading items have landed.
};

/// That reduction, for ranks that can see each other's polls. Throws Error if their requests differ.
KVFERRY_API Poll agree(Poll mine, const Poll& other);

struct EndedRequest {
  RequestId request = 0;
  Outcome outcome{};
};

/// The numbers cross the wire.
enum class Awaiting : std::uint8_t {
  other_side,  ///< A sender, or some of the receivers, to come.
  space,       ///< A receiver's slot or pages.
  data,        ///< The sender's next chunk, or its ready signal.
  bytes,       ///< Writes under way.
  stop,        ///< The room has failed, and its writes have yet to stop.
};

struct OpenRoom {
  RoomId room = 0;
  Awaiting awaiting = Awaiting::other_side;

  friend bool operator==(const OpenRoom&, const OpenRoom&) = default;
};

/// An engine has at most one sender, of any kind, at a time. Destroying it cancels its rooms and waits until
/// their sources are free. Only wait(), close() and the destructor block.
class KVFERRY_API RoomSender {
 public:
  RoomSender(const RoomSender&) = delete;
  RoomSender& operator=(const RoomSender&) = delete;

  /// Opens a room, which concluded() will then report exactly once: at once, if its receiver has already
  /// given up. False if this sender has begun the room before. Throws Error for another DP group's room.
  [[nodiscard]] bool begin(RoomId room);
  /// Gives up, and tells the receivers why. Does nothing unless the room is open.
  void fail(RoomId room, std::string reason);

  /// Takes the rooms that have ended and whose sources are free.
  [[nodiscard]] std::vector<Concluded> concluded();
  /// Blocks until concluded() has something. False after `timeout`.
  bool wait(std::chrono::milliseconds timeout);
  /// Readable while concluded() has something. Poll it; do not read or close it.
  [[nodiscard]] int descriptor();
  /// What each room that was begun is waiting for, by room.
  [[nodiscard]] std::vector<OpenRoom> open_rooms() const;
  /// Does what the destructor does, while other threads may still call. Later rooms end as cancelled.
  void close();

 protected:
  RoomSender(Engine& engine, const SenderConfig& config);
  ~RoomSender();

  const std::shared_ptr<SendingSide> side_;
};

/// Destroying a receiver cancels its requests and waits until nothing can write their memory. Only wait(),
/// close() and the destructor block.
class KVFERRY_API RoomReceiver {
 public:
  RoomReceiver(const RoomReceiver&) = delete;
  RoomReceiver& operator=(const RoomReceiver&) = delete;

  [[nodiscard]] Poll poll();
  /// The request polls as failed from now on, and settling ends it. Does nothing unless it is staged.
  void cancel(RequestId request);

  /// Blocks until a request has made progress or failed since the last poll(). False after `timeout`. Other
  /// ranks' progress does not end the wait.
  bool wait(std::chrono::milliseconds timeout);
  /// Readable while wait() would return at once. Poll it; do not read or close it.
  [[nodiscard]] int descriptor();
  /// What each room is waiting for, by room. One with several senders gives the earliest of their stages.
  [[nodiscard]] std::vector<OpenRoom> open_rooms() const;
  /// Does what the destructor does, while other threads may still call. Later rooms end as cancelled.
  void close();

 protected:
  explicit RoomReceiver(std::shared_ptr<ReceivingSide> side);
  ~RoomReceiver();

  const std::shared_ptr<ReceivingSide> side_;
};

}  // namespace kvferry
