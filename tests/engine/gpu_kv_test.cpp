// KV rooms between caches on GPUs. These run on the driver double, and unchanged on a GPU.
#include "common/catch.hpp"
#include "common/kv_cache.hpp"
#include "engine/gpu_node.hpp"

namespace kvferry::test {
namespace {

// Three in four of the cache's buffers have their place on the GPU.
struct GpuKvRank {
  GpuKvRank(Transport transport, KvScenario& scenario, const KvNode& node, std::uint32_t rank)
      : engine({.transport = transport}),
        cache(scenario.model, node, rank, scenario.dice, [&](std::span<std::byte> bytes) -> LocalRegion {
          std::span<std::byte> place = bytes;
          if (scenario.dice.from(0, 3) > 0) {
            place = twins.emplace_back(bytes, cuda::allocate_device(cuda::open_gpu(0), bytes.size()))
                        .second.bytes();
          }
          return regions.emplace_back(engine.register_memory(place.data(), place.size()));
        }) {}
  GpuKvRank(const GpuKvRank&) = delete;
  GpuKvRank& operator=(const GpuKvRank&) = delete;
  ~GpuKvRank() {
    sender.reset();
    receiver.reset();
    regions.clear();
  }

  void upload() const {
    for (const auto& [original, twin] : twins) copy_memory(twin.bytes(), original);
  }
  void download() const {
    for (const auto& [original, twin] : twins) copy_memory(original, twin.bytes());
  }

  Engine engine;
  std::vector<std::pair<std::span<std::byte>, GpuMemory>> twins;
  std::deque<Region> regions;
  KvCache cache;
  std::optional<KvSender> sender;
  std::optional<KvReceiver> receiver;
};

Outcome hand_over(Transport transport, unsigned seed) {
  constexpr RoomId room = 1;
  KvScenario scenario(seed, 2);
  const BootstrapServer server({.listen = "127.0.0.1:0", .embedded = true});
  std::deque<GpuKvRank> prefills;
  std::deque<GpuKvRank> decodes;
  for (std::uint32_t index = 0; index < scenario.prefill.ranks(); ++index) {
    GpuKvRank& rank = prefills.emplace_back(transport, scenario, scenario.prefill, index);
    rank.cache.fill();
    rank.upload();
    rank.sender.emplace(rank.engine, KvSenderConfig{.bootstrap = server.url(), .layout = rank.cache.layout});
    std::ignore = rank.sender->begin(room);
    for (const KvChunk& chunk : scenario.chunks(rank.cache, room)) rank.sender->send(chunk);
  }
  for (std::uint32_t index = 0; index < scenario.decode.ranks(); ++index) {
    GpuKvRank& rank = decodes.emplace_back(transport, scenario, scenario.decode, index);
    rank.upload();
    rank.receiver.emplace(rank.engine, rank.cache.layout);
    rank.receiver->stage(room, {server.url(), room, scenario.model.tokens(), rank.cache.all_pages(true)});
  }
  for (GpuKvRank& rank : prefills) {
    if (!rank.sender->wait(patience)) return {Status::timed_out, "a sender never concluded"};
    if (Outcome outcome = rank.sender->concluded().at(0).outcome; !outcome.landed()) return outcome;
  }
  for (GpuKvRank& rank : decodes) {
    if (!eventually([&] { return rank.receiver->poll().codes.at(0) == Poll::complete; }))
      return {Status::timed_out, "a receiver never heard"};
    rank.download();
    if (!rank.cache.holds_what_it_wanted()) return {Status::failed, "the wrong bytes landed"};
  }
  return {};
}

TEST_CASE("KV moves between random layouts that lie partly on a GPU", "[transports]") {
  const Transport transport = EACH_GPU_TRANSPORT();
  Actor<NodeState> process(Where::own_process);
  for (unsigned seed = 0; seed < 6; ++seed) {
    CAPTURE(transport, seed);
    CHECK(process.call([transport, seed](NodeState&) { return hand_over(transport, seed); }) == Outcome());
  }
}

}  // namespace
}  // namespace kvferry::test
