// An engine with memory of every kind, in a process of its own. CUDA does not survive a fork, so the test's
// own process never uses it.
#pragma once

#include <array>
#include <map>
#include <optional>

#include "common/actor.hpp"
#include "common/bytes.hpp"
#include "common/catch.hpp"
#include "common/waiting.hpp"
#include "engine/core.hpp"
#include "kvferry/kvferry.hpp"
#include "transport/cuda/gate.hpp"

namespace kvferry::test {

inline std::vector<Transport> gpu_transports() {
  std::vector<Transport> all = transports();
  if (all.front() != Transport::verbs) all.push_back(Transport::cuda);
  return all;
}

#define EACH_GPU_TRANSPORT() GENERATE(from_range(gpu_transports()))

enum Kind : std::uint8_t { host, allocated, block, vmm };
inline constexpr std::size_t kind_count = 4;
inline constexpr std::size_t vmm_chunk_bytes = 2 << 20;
inline constexpr std::size_t pool_bytes = 3 * vmm_chunk_bytes;

/// Its region is named by the number of its kind.
struct Pool {
  Pool(Engine& engine, Kind kind, int device) {
    const std::string name = std::to_string(kind);
    if (kind == host) own.resize(pool_bytes);
    if (kind == block) memory = cuda::allocate_device(cuda::open_gpu(device), pool_bytes);
    if (kind == vmm) memory = allocate_gpu_memory(device, pool_bytes, vmm_chunk_bytes);
    region = kind == allocated
                 ? engine.allocate(pool_bytes, name)
                 : engine.register_memory(kind == host ? own.data() : memory.data(), pool_bytes, name);
    bytes = region.bytes();
  }

  void put(const Bytes& contents) const { copy_memory(bytes, contents); }
  [[nodiscard]] Bytes fetch() const {
    Bytes contents(pool_bytes);
    copy_memory(contents, bytes);
    return contents;
  }

  Bytes own;
  GpuMemory memory;
  std::span<std::byte> bytes;
  Region region;
};

inline Bytes pattern(std::uint64_t seed) {
  Bytes bytes(pool_bytes);
  fill(bytes, seed);
  return bytes;
}

inline Bytes guards() {
  Bytes bytes(pool_bytes);
  wipe(bytes);
  return bytes;
}

enum class Shape : std::uint8_t { tiny, whole, spans, pages };

/// A batch of one shape between some pairs of kinds.
struct Plan {
  static constexpr std::uint32_t every_pair = 0xffff;
  static constexpr std::uint32_t pair(Kind from, Kind to) { return 1U << (from * kind_count + to); }

  std::uint32_t pairs = 0;
  Shape shape = Shape::whole;

  /// Calls `visit(from, to, copies)`, whose local offsets are the source's. Each pair has a quarter of both
  /// pools.
  void each(auto visit) const {
    for (std::size_t index = 0; index < kind_count * kind_count; ++index) {
      if ((pairs >> index & 1U) == 0) continue;
      const std::size_t from = index / kind_count;
      const std::size_t to = index % kind_count;
      visit(from, to, copies(to * pool_bytes / kind_count, from * pool_bytes / kind_count));
    }
  }

  static constexpr std::uint32_t page_count = 150;
  static constexpr std::uint64_t page_bytes = 4096;
  static constexpr std::uint64_t head_bytes = 256;
  static std::uint32_t target_page(std::uint32_t page) { return page * 7 % page_count; }

 private:
  [[nodiscard]] std::vector<Copy> copies(std::uint64_t from, std::uint64_t to) const {
    if (shape == Shape::whole) return {{1, 2, pool_bytes - 5}};
    if (shape == Shape::tiny) return {{from, to, 64}};
    std::vector<Copy> all;
    for (std::uint64_t i = 0; shape == Shape::spans && i < 4200; ++i)
      all.push_back({from + i * 101, to + i * 96, 16 + i % 17});
    for (std::uint32_t page = 0; shape == Shape::pages && page < page_count; ++page) {
      all.push_back({from + page * page_bytes, to + target_page(page) * page_bytes, head_bytes});
      all.push_back(
          {all.back().local_offset + 2 * head_bytes, all.back().remote_offset + 2 * head_bytes, head_bytes});
    }
    return all;
  }
};

struct NodeState {
  void start(Transport transport, int device = 0) {
    engine.emplace(
        EngineConfig{.transport = transport, .deadlines = {.fence = fence}, .ring_budget = ring_budget});
    for (const Kind kind : {host, allocated, block, vmm}) pools.emplace_back(*engine, kind, device);
  }

  void fill_all() const {
    for (std::size_t kind = 0; kind < kind_count; ++kind) pools[kind].put(pattern(kind));
  }
  void wipe_all() const {
    for (const Pool& pool : pools) pool.put(guards());
  }

  /// Whether the pools hold what the plan brought, and otherwise only guards.
  [[nodiscard]] bool got(const Plan& plan) const {
    std::vector<Bytes> expected(kind_count, guards());
    plan.each([&](std::size_t from, std::size_t to, const std::vector<Copy>& copies) {
      for (const Copy& copy : copies)
        fill(std::span(expected[to]).subspan(copy.remote_offset, copy.length), from, copy.local_offset);
    });
    return std::ranges::equal(pools, expected,
                              [](const Pool& pool, const Bytes& bytes) { return same(pool.fetch(), bytes); });
  }

  Batch batch(const Peer& peer, const Plan& plan, bool reading) const {
    Batch made;
    plan.each([&](std::size_t from, std::size_t to, std::vector<Copy> copies) {
      const LocalRegion local = pools[reading ? to : from].region;
      const RemoteRegion remote = peer.region(std::to_string(reading ? from : to));
      for (Copy& copy : copies) {
        if (reading) std::swap(copy.local_offset, copy.remote_offset);
      }
      if (plan.shape != Shape::pages) return void(made.add(local, remote, copies));
      std::array<std::vector<std::uint32_t>, 2> pages;
      for (std::uint32_t page = 0; page < Plan::page_count; ++page) {
        pages[reading ? 1 : 0].push_back(page);
        pages[reading ? 0 : 1].push_back(Plan::target_page(page));
      }
      const PageField field{local,
                            remote,
                            copies[0].local_offset,
                            copies[0].remote_offset,
                            Plan::page_bytes,
                            Plan::page_bytes,
                            Plan::head_bytes,
                            {},
                            {2, 2 * Plan::head_bytes, 2 * Plan::head_bytes}};
      made.add_pages(pages[0], pages[1], {&field, 1});
    });
    return made;
  }

  void start_moving(const std::string& address, const Plan& plan, bool reading) {
    const Peer peer = engine->peer(address);
    Batch made = batch(peer, plan, reading);
    moving = reading ? peer.start_read(std::move(made))
                     : peer.start_write(std::move(made), {.notification = "done"});
  }

  void hold(cuda::Queue cuda::Station::* queue) {
    gate.emplace(stream_of(engine->core()->hub().registry(), pools[block].region.id(), queue));
  }

  std::chrono::milliseconds fence = patience;
  std::uint64_t ring_budget = EngineConfig().ring_budget;
  std::optional<Engine> engine;
  std::vector<Pool> pools;
  std::optional<Completion> moving;
  std::future<void> freeing;
  std::optional<Gate> gate;
  std::optional<BootstrapServer> server;
  std::optional<EmbeddingSender> sender;
  std::optional<EmbeddingReceiver> receiver;
};

class Node : public Actor<NodeState> {
 public:
  explicit Node(Transport transport, std::chrono::milliseconds fence = patience) : Actor(Where::own_process) {
    address = call([transport, fence](NodeState& state) {
      state.fence = fence;
      state.start(transport);
      state.fill_all();
      return state.engine->address();
    });
  }

  void fill_all() {
    call([](NodeState& state) { state.fill_all(); });
  }
  void wipe_all() {
    call([](NodeState& state) { state.wipe_all(); });
  }
  bool got(const Plan& plan) {
    return call([plan](NodeState& state) { return state.got(plan); });
  }
  void start(const Node& peer, const Plan& plan, bool reading = false) {
    call([plan, reading](NodeState& state, const std::string& to) { state.start_moving(to, plan, reading); },
         peer.address);
  }
  Outcome finish() {
    return call([](NodeState& state) { return state.moving->wait(); });
  }
  Outcome write(const Node& peer, const Plan& plan) {
    start(peer, plan);
    return finish();
  }
  Outcome read(const Node& peer, const Plan& plan) {
    start(peer, plan, true);
    return finish();
  }
  std::size_t notifications() {
    return call([](NodeState& state) { return state.engine->notifications().size(); });
  }
  std::uint64_t lent_bytes() {
    return call([](NodeState& state) { return state.engine->stats().gpu_to_gpu_bytes; });
  }
  void hold_incoming() {
    call([](NodeState& state) { state.hold(&cuda::Station::incoming); });
  }
  void open_gate() {
    call([](NodeState& state) { state.gate->open(); });
  }

  std::string address;
};

}  // namespace kvferry::test
