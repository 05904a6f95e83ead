// Embedding rows, from encode ranks to prefill ranks. Threads: any thread may call anything here, at the
// same time, except that an object must not be destroyed while it is in use.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/dtype.hpp"
#include "kvferry/export.hpp"
#include "kvferry/ready.hpp"
#include "kvferry/region.hpp"
#include "kvferry/room.hpp"

namespace kvferry {

namespace control {
class EmbeddingIntake;
}

/// The rows that one rank takes.
struct Shard {
  std::uint64_t start = 0;
  std::uint64_t count = 0;

  friend bool operator==(const Shard&, const Shard&) = default;
};

/// Splits rows evenly; the first `rows % tp_size` ranks take one more. Throws Error for a bad rank.
KVFERRY_API Shard shard_of(std::uint64_t rows, std::uint32_t tp_size, std::uint32_t tp_rank);

/// A second tensor of rows x (hidden x levels) elements, sharded like the first.
struct DeepstackRows {
  LocalRegion source{};
  std::uint64_t offset = 0;
  std::uint32_t levels = 0;
};

/// A room's rows x hidden contiguous elements, at `offset` bytes into `source`.
struct EmbeddingChunk {
  RoomId room = 0;
  LocalRegion source{};
  std::uint64_t offset = 0;
  std::uint64_t rows = 0;
  std::uint32_t hidden = 0;
  DType dtype = DType::bfloat16;
  std::optional<DeepstackRows> deepstack{};
  std::optional<Ready> ready{};
};

/// Every encode rank holds the whole item, begins its room and sends it.
class KVFERRY_API EmbeddingSender : public RoomSender {
 public:
  /// Throws Error for a bad configuration. The bootstrap server need not be up yet.
  EmbeddingSender(Engine& engine, const SenderConfig& config);

  /// Hands over the rows, which must not change until the room has concluded. Does nothing if the room has
  /// ended. Throws Error if it was not begun, already has its rows, or the rows lie outside their region.
  void send(const EmbeddingChunk& chunk);
};

/// Slot `i` is the `slot_bytes` at `i x slot_bytes`. There are as many as fit in the region. On every rank,
/// a slot must hold an item's largest shard.
struct SlotPool {
  LocalRegion region{};
  std::uint64_t slot_bytes = 0;
};

struct EmbeddingReceiverConfig {
  SlotPool pool{};
  std::uint32_t hidden = 0;
  DType dtype = DType::bfloat16;
  std::optional<SlotPool> deepstack_pool{};  ///< An item has the same slot number in both pools.
  /// With a deepstack pool: the levels that every item must have. Unset takes whatever fits, or none.
  std::optional<std::uint32_t> deepstack_levels{};
  std::uint32_t tp_size = 1;
  std::uint32_t tp_rank = 0;
  bool shard = true;    ///< False gives every rank all rows.
  std::string model{};  ///< Must equal the sender's.
};

struct EmbeddingItem {
  std::uint32_t index = 0;  ///< The caller's own; it comes back with the landed item.
  std::string bootstrap{};  ///< The base URL of the server at which the sender is found.
  RoomId room = 0;
  std::uint64_t rows = 0;  ///< Of the whole item, not of this rank's shard.
};

using SlotId = std::uint32_t;

struct LandedItem {
  RequestId request = 0;
  std::uint32_t index = 0;
  RoomId room = 0;
  std::optional<SlotId> slot{};  ///< The rows are packed at its start. An empty shard has none.
  std::uint64_t row_start = 0;
  std::uint64_t row_count = 0;
  std::uint64_t rows = 0;
  bool sharded = false;  ///< Other ranks hold the other rows.
  std::uint32_t deepstack_levels = 0;
  Transport transport = Transport::automatic;
};

/// The first two lists are in the same order on every rank.
struct Settled {
  std::vector<LandedItem> items{};
  std::vector<EndedRequest> ended{};
  /// Those of `ended` whose failure began on this rank: neither a sender nor another rank reported it.
  std::vector<RequestId> failed_here{};
};

struct SlotCounts {
  std::uint32_t free = 0;
  std::uint32_t receiving = 0;         ///< Leased to items that settle() has not handed out.
  std::uint32_t awaiting_release = 0;  ///< Handed out.
  std::uint32_t held = 0;              ///< Of rooms that ended, until nothing can still write them.
};

class KVFERRY_API EmbeddingReceiver : public RoomReceiver {
 public:
  /// Throws Error for a bad configuration.
  EmbeddingReceiver(Engine& engine, const EmbeddingReceiverConfig& config);

  /// Every TP rank stages the same requests in the same order. Throws Error, and stages nothing, for an id
  /// that is still staged or a malformed URL.
  void stage(RequestId request, std::span<const EmbeddingItem> items);
  /// Takes poll()'s result, reduced over the TP ranks. It alone hands out items and ends requests. Throws
  /// Error, and changes nothing, if `agreed` claims more than this rank has.
  [[nodiscard]] Settled settle(const Poll& agreed);
  /// Returns handed-out slots. Throws Error, and releases none, if one of them is not handed out.
  void release(std::span<const SlotId> slots);
  /// The slots that settle() has handed out and release() has not taken back.
  [[nodiscard]] std::vector<SlotId> awaiting_release() const;
  /// A change in the held slots also ends wait().
  [[nodiscard]] SlotCounts slots() const;

 private:
  control::EmbeddingIntake& intake_;
};

}  // namespace kvferry
