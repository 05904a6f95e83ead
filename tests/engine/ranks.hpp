// Servers, encode ranks and prefill ranks that a test drives step by step, in its own process or in theirs.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/actor.hpp"
#include "common/bytes.hpp"
#include "common/waiting.hpp"
#include "kvferry/kvferry.hpp"

namespace kvferry::test {

/// A plain value, so that it can be sent to a rank's process.
struct Setup {
  Transport transport = Transport::automatic;
  Deadlines deadlines{};
  bool allocated = false;
  std::uint32_t tp_size = 1;
  std::uint32_t tp_rank = 0;
  std::uint32_t dp_size = 1;
  std::uint32_t dp_rank = 0;
  std::uint32_t hidden = 8;
  DType dtype = DType::float32;
  std::uint32_t levels = 0;
  std::uint32_t slots = 2;
  std::uint64_t slot_bytes = 1024;
  bool shard = true;
  const char* model = "";
  const char* node = "";
  const char* secret = "";

  [[nodiscard]] Setup rank(std::uint32_t number, std::uint32_t of) const {
    Setup changed = *this;
    changed.tp_rank = number;
    changed.tp_size = of;
    return changed;
  }
  [[nodiscard]] std::uint64_t row_bytes() const { return hidden * size_of(dtype); }
};

/// Registered memory of either kind, full of guard bytes.
struct Buffer {
  Buffer(Engine& engine, std::size_t size, bool allocated, const std::string& name = "");

  Bytes own;
  Region region;
};

struct ServerState {
  std::optional<BootstrapServer> server;
};

class Server : public Actor<ServerState> {
 public:
  using Actor::Actor;
  void start(bool embedded = false);

  std::string url;
};

struct EncoderState {
  Setup setup;
  std::optional<Engine> engine;
  std::multimap<RoomId, Buffer> sources;
  std::optional<EmbeddingSender> sender;
  std::map<RoomId, Outcome> concluded;
};

class Encoder : public Actor<EncoderState> {
 public:
  using Actor::Actor;
  void start(const Setup& setup, const Server& server);

  bool begin(RoomId room);
  /// The rows are the pattern `room`, and the deepstack rows the pattern `~room`.
  void send(RoomId room, std::uint64_t rows);
  void begin_and_send(RoomId room, std::uint64_t rows);
  void fail(RoomId room, const std::string& reason);
  bool has_links();
  bool has_concluded(RoomId room, std::chrono::milliseconds within);
  /// Waits for it.
  Outcome outcome(RoomId room);
};

struct PrefillState {
  Setup setup;
  std::optional<Engine> engine;
  std::optional<Buffer> pool;
  std::optional<Buffer> deepstack_pool;
  std::optional<EmbeddingReceiver> receiver;
  std::vector<LandedItem> items;
  std::map<RequestId, Outcome> ended;

  [[nodiscard]] std::span<std::byte> slot(SlotId number) const {
    return pool->region.bytes().subspan(number * setup.slot_bytes, setup.slot_bytes);
  }
};

struct Wanted {
  RoomId room = 0;
  std::uint64_t rows = 0;
  std::string bootstrap{};
  static auto members(auto& self) { return std::tie(self.room, self.rows, self.bootstrap); }
};

class Prefill : public Actor<PrefillState> {
 public:
  using Actor::Actor;
  void start(const Setup& setup);

  /// Items are indexed by their position.
  void stage(RequestId request, const std::vector<Wanted>& items);
  void cancel(RequestId request);
  void release(SlotId slot);
  /// Waits a moment for news first.
  Poll poll();
  void settle(const Poll& agreed);
  /// Polls and settles, on this rank alone, until the request ends.
  Outcome outcome(RequestId request);
  std::optional<Outcome> ended(RequestId request);

  /// Everything handed out so far.
  std::vector<LandedItem> items();
  /// Whether the item's slots hold its rows, and then only guard bytes.
  bool has_rows_of(const LandedItem& item);
  bool pool_is_untouched();
  SlotCounts slots();
  std::vector<SlotId> awaiting_release();
  EngineStats stats();
};

/// One round of polling, agreeing by MIN and settling.
void settle_together(const std::vector<Prefill*>& ranks);
/// Rounds until the request ends. Gives each rank's outcome.
std::vector<Outcome> outcomes(const std::vector<Prefill*>& ranks, RequestId request);

}  // namespace kvferry::test
