// KV pages, from prefill ranks to decode ranks. Threads: any thread may call anything here, at the same
// time, except that an object must not be destroyed while it is in use.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/export.hpp"
#include "kvferry/kv_layout.hpp"
#include "kvferry/ready.hpp"
#include "kvferry/room.hpp"

namespace kvferry {

namespace control {
class KvIntake;
}

/// The pages that hold some tokens, in token order. The first holds `first_token`.
struct PageList {
  std::vector<std::uint32_t> pages{};
  std::uint64_t first_token = 0;
  /// Just past the last token. Unset is the end of the last page or, for a receiver's cache, of the prompt.
  std::optional<std::uint64_t> end_token{};
};

struct ExtraPages {
  std::string part{};
  PageList list{};
};

struct KvPages {
  PageList cache{};
  std::vector<ExtraPages> extras{};  ///< For parts that do not follow the cache.
};

struct LayerRange {
  std::uint32_t first = 0;
  std::uint32_t end = 0;

  friend bool operator==(const LayerRange&, const LayerRange&) = default;
};

/// Some tokens of some layers. For each part and layer, a chunk starts where the one before it ended.
struct KvChunk {
  RoomId room = 0;
  KvPages pages{};
  std::optional<LayerRange> layers{};  ///< Unset is all of this rank's.
  bool last = true;                    ///< With it, this rank has handed over everything.
  std::optional<Ready> ready{};
};

struct KvSenderConfig {
  std::string bootstrap{};  ///< These four are as in SenderConfig.
  std::string node{};
  std::uint32_t dp_size = 1;
  std::uint32_t dp_rank = 0;
  KvLayout layout{};
};

/// Every prefill rank begins the room and sends its chunks. Whatever a receiver does not want is left out.
class KVFERRY_API KvSender : public RoomSender {
 public:
  /// Throws Error for a bad configuration or layout. The bootstrap server need not be up yet.
  KvSender(Engine& engine, const KvSenderConfig& config);

  /// Hands over pages, which must not change until the room has concluded. Its cost follows the page lists,
  /// not the pieces. Does nothing if the room has ended. Throws Error if it was not begun or has had its last
  /// chunk, or if the pages or layers are not this rank's.
  void send(const KvChunk& chunk);

 private:
  KvSender(Engine& engine, const KvSenderConfig& config, std::shared_ptr<const KvLayout> layout);

  std::shared_ptr<const KvLayout> layout_;
};

struct KvRequest {
  std::string bootstrap{};  ///< The base URL of the server at which the prefill node is found.
  RoomId room = 0;
  std::uint64_t tokens = 0;  ///< Of the whole prompt.
  /// Where to put them. Tokens outside the cache's list, such as a prefix that is here already, do not move.
  /// Unset tells the senders that this rank is waiting for space, until grant().
  std::optional<KvPages> pages{};
};

struct LandedLayers {
  RequestId request = 0;
  LayerRange layers{};  ///< All that was granted of them is in place, on every rank that agreed.
};

struct EndedKvRequest {
  RequestId request = 0;
  Outcome outcome{};
  Transport transport = Transport::automatic;
  /// Only after an RDMA device has stopped answering: it may still write the pages, so never reuse them.
  bool pages_held = false;
};

/// The first two lists are in the same order on every rank.
struct KvSettled {
  std::vector<LandedLayers> landed{};
  std::vector<EndedKvRequest> ended{};
  std::vector<RequestId> failed_here{};  ///< As in Settled.
};

/// A request's pages are the caller's again when settle() ends it, and not before. In a Poll its items are
/// this rank's layers.
class KVFERRY_API KvReceiver : public RoomReceiver {
 public:
  /// Throws Error for a bad layout.
  KvReceiver(Engine& engine, const KvLayout& layout);

  /// Every rank stages the same requests in the same order. Throws Error, and stages nothing, for an id that
  /// is still staged or a malformed URL. Pages that cannot hold the request fail it, on both sides.
  void stage(RequestId id, const KvRequest& request);
  /// Gives its pages to a request that was staged without. Does nothing if it has failed. Throws Error if it
  /// is not staged or has its pages.
  void grant(RequestId id, const KvPages& pages);
  /// Takes poll()'s result, reduced over the ranks. A failed request ends once every rank has stopped its
  /// writes, which can take further rounds. Throws Error, and changes nothing, if `agreed` claims more than
  /// this rank has.
  [[nodiscard]] KvSettled settle(const Poll& agreed);

 private:
  control::KvIntake& intake_;
};

}  // namespace kvferry
