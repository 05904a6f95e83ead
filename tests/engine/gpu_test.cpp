// GPU memory through the API. These run on the driver double, and unchanged on a GPU.
#include "common/catch.hpp"
#include "engine/gpu_node.hpp"
#include "transport/cuda/staged.hpp"
#include "transport/enroll.hpp"

namespace kvferry::test {
namespace {

constexpr Plan block_to_vmm{Plan::pair(block, vmm)};
constexpr Plan vmm_to_block{Plan::pair(vmm, block)};

std::uint64_t gpu_to_gpu_bytes(const Plan& plan) {
  std::uint64_t bytes = 0;
  plan.each([&](std::size_t from, std::size_t to, const std::vector<Copy>& copies) {
    for (const Copy& copy : copies) bytes += from >= block && to >= block ? copy.length : 0;
  });
  return bytes;
}

TEST_CASE("writes and reads join host and GPU memory, also within one batch", "[transports]") {
  const Transport transport = EACH_GPU_TRANSPORT();
  Node source(transport);
  Node target(transport);
  std::uint64_t pulled = 0;
  for (const Plan& plan :
       {block_to_vmm, Plan{Plan::pair(allocated, block)}, Plan{Plan::pair(vmm, host), Shape::spans},
        Plan{Plan::pair(vmm, block), Shape::spans}, Plan{Plan::every_pair, Shape::tiny},
        Plan{Plan::every_pair, Shape::pages},
        Plan{Plan::pair(host, vmm) | Plan::pair(block, host) | Plan::pair(block, vmm), Shape::spans}}) {
    CAPTURE(transport, plan.pairs, plan.shape);
    target.wipe_all();
    REQUIRE(source.write(target, plan) == Outcome());
    CHECK(target.got(plan));
    CHECK(target.notifications() == 1);
    target.wipe_all();
    REQUIRE(target.read(source, plan) == Outcome());
    CHECK(target.got(plan));
    if (transport == Transport::cuda) pulled += 2 * gpu_to_gpu_bytes(plan);
  }
  CHECK(eventually([&] { return source.lent_bytes() == pulled; }));
}

TEST_CASE("automatic mode pulls from GPU to GPU, and says so") {
  Node source(Transport::automatic);
  Node target(Transport::automatic);
  target.wipe_all();
  CHECK(source.write(target, block_to_vmm) == Outcome());
  CHECK(target.got(block_to_vmm));
  CHECK(source.lent_bytes() == gpu_to_gpu_bytes(block_to_vmm));
  for (Node* node : {&source, &target}) {
    CHECK(node->call([](NodeState& state) { return state.engine->links().at(0).transport; }) ==
          Transport::shm);
    CHECK(node->call([](NodeState& state) { return state.engine->links().at(0).gpu_transport; }) ==
          Transport::cuda);
  }
}

TEST_CASE("two engines in one process pull from each other") {
  Actor<NodeState> both(Where::own_process);
  CHECK(both.call([](NodeState& source) {
    NodeState target;
    source.start(Transport::cuda);
    target.start(Transport::cuda);
    source.fill_all();
    target.wipe_all();
    const Plan plan{Plan::every_pair, Shape::pages};
    source.start_moving(target.engine->address(), plan, false);
    const bool right = source.moving->wait().landed() && target.got(plan);
    source.pools.clear();
    return right && source.engine->stats().gpu_to_gpu_bytes == gpu_to_gpu_bytes(plan);
  }));
}

TEST_CASE("transfers and a graph capture do not disturb each other") {
  const Transport transport = GENERATE(Transport::tcp, Transport::cuda);
  Actor<NodeState> both(Where::own_process);
  CHECK(both.call([transport](NodeState& source) {
    NodeState target;
    source.start(transport);
    target.start(transport);
    source.fill_all();
    target.wipe_all();
    const auto begin = reinterpret_cast<PFN_cuStreamBeginCapture_v10010>(
        cuda::find_driver_function("cuStreamBeginCapture", 10010));
    const auto end = reinterpret_cast<PFN_cuStreamEndCapture_v10000>(
        cuda::find_driver_function("cuStreamEndCapture", 10000));
    const cuda::Stream model(cuda::open_gpu(0));
    cuda::check(cuda::driver().cuCtxPushCurrent(model.gpu().context), "enter the context");
    cuda::check(begin(model.handle(), CU_STREAM_CAPTURE_MODE_GLOBAL), "begin a capture");
    const Plan plan{Plan::every_pair, Shape::pages};
    source.start_moving(target.engine->address(), plan, false);
    const Outcome outcome = source.moving->wait();
    CUgraph graph = nullptr;
    cuda::check(end(model.handle(), &graph), "end the capture");
    return outcome.landed() && target.got(plan);
  }));
}

TEST_CASE("staging goes on through small buffers when nothing may be pinned") {
  Actor<NodeState> both(Where::own_process);
  CHECK(both.call([](NodeState& source) {
    NodeState target;
    for (NodeState* state : {&source, &target}) {
      state->ring_budget = 0;
      state->start(Transport::shm);
    }
    source.fill_all();
    target.wipe_all();
    const Plan plan{Plan::every_pair, Shape::pages};
    source.start_moving(target.engine->address(), plan, false);
    return source.moving->wait().landed() && target.got(plan);
  }));
}

TEST_CASE("memory that cannot be shared is staged, unless cuda was asked for") {
  const Transport transport = GENERATE(Transport::automatic, Transport::cuda);
  Node source(transport);
  Node target(Transport::automatic);
  source.call([](NodeState& state) {  // An import cannot be exported again.
    Pool& pool = state.pools[vmm];
    std::array<int, 2> ends{};
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data());
    const GpuExport offer(pool.bytes, HandleKind::posix_descriptor);
    offer.send_descriptors(ends[0]);
    static const GpuMemory imported = import_gpu_memory(0, offer.description(), ends[1]);
    pool.region = state.engine->register_memory(imported.data(), imported.size());
  });
  target.wipe_all();
  const Outcome outcome = source.write(target, vmm_to_block);
  CAPTURE(outcome);
  CHECK(outcome.status == (transport == Transport::cuda ? Status::unavailable : Status::landed));
  CHECK(mentions(outcome.reason, "cannot be exported") == (transport == Transport::cuda));
  CHECK(target.got(outcome.landed() ? vmm_to_block : Plan()));
  CHECK(source.lent_bytes() == 0);
}

TEST_CASE("cuda does not meet another transport that was asked for by name") {
  Node source(Transport::cuda);
  Node target(Transport::tcp);
  const Outcome outcome = thrown_by([&] { source.start(target, block_to_vmm); });
  CHECK(outcome.status == Status::unavailable);
  CHECK(mentions(outcome.reason, "cuda"));
}

TEST_CASE("a mixed batch that is partly out of bounds moves nothing", "[transports]") {
  const Transport transport = EACH_GPU_TRANSPORT();
  Node source(transport);
  Node target(transport);
  target.wipe_all();
  const auto write = [](NodeState& state, const std::string& address) {
    const Peer peer = state.engine->peer(address);
    return peer.write(
        state.batch(peer, block_to_vmm, false)
            .add(state.pools[host].region, peer.region(std::to_string(block)), {0, pool_bytes - 1, 2}));
  };
  CHECK(source.call(write, target.address).status == Status::out_of_bounds);
  CHECK(target.got({}));
}

TEST_CASE("a range that was remapped is refused until it is registered again", "[transports]") {
  const Transport transport = EACH_GPU_TRANSPORT();
  Node remapped(transport);
  Node other(transport);
  REQUIRE(remapped.write(other, vmm_to_block) == Outcome());
  remapped.call([](NodeState& state) {
    remap(cuda::open_gpu(0), state.pools[vmm].bytes.subspan(vmm_chunk_bytes, vmm_chunk_bytes));
  });
  other.wipe_all();
  for (const Outcome& outcome : {remapped.write(other, vmm_to_block), other.read(remapped, vmm_to_block),
                                 other.write(remapped, block_to_vmm)}) {
    CHECK(outcome.status == Status::failed);
    CHECK(mentions(outcome.reason, "remapped"));
  }
  CHECK(other.got({}));

  remapped.call([](NodeState& state) {
    Pool& pool = state.pools[vmm];
    pool.region = state.engine->register_memory(pool.bytes.data(), pool_bytes, std::to_string(vmm));
  });
  remapped.fill_all();
  CHECK(remapped.write(other, vmm_to_block) == Outcome());
  CHECK(other.got(vmm_to_block));
}

TEST_CASE("a busy GPU holds up its own transfer, and not the engine") {
  const Transport transport = EACH_GPU_TRANSPORT();
  Node source(transport);
  Node target(transport);
  REQUIRE(source.write(target, block_to_vmm) == Outcome());
  target.wipe_all();
  target.hold_incoming();
  source.start(target, block_to_vmm);
  const auto overtaken = [](NodeState& state, const std::string& address) {
    const Peer peer = state.engine->peer(address);
    bool landed = true;
    for (int round = 0; round < 20; ++round) landed = landed && peer.write(Batch(), {"hello"}).landed();
    return landed && !state.moving->poll();
  };
  CHECK(source.call(overtaken, target.address));
  target.open_gate();
  CHECK(source.finish() == Outcome());
  CHECK(target.got(block_to_vmm));
}

TEST_CASE("a peer that dies while the GPU has its transfer hurts only that transfer") {
  const Transport transport = GENERATE(Transport::tcp, Transport::cuda);
  Node source(transport);
  Node target(transport);
  REQUIRE(source.write(target, block_to_vmm) == Outcome());
  target.hold_incoming();
  source.start(target, vmm_to_block);
  SECTION("the target") {
    target.kill();
    CHECK(source.finish().status == Status::peer_lost);
  }
  SECTION("the source") {
    source.kill();
    target.open_gate();
    CHECK(eventually(
        [&] { return target.call([](NodeState& state) { return state.engine->links().empty(); }); }));
    target.wipe_all();
    CHECK(Node(transport).write(target, block_to_vmm) == Outcome());
    CHECK(target.got(block_to_vmm));
  }
}

TEST_CASE("taking memory back waits for the kernels that were launched on it") {
  Actor<NodeState> process(Where::own_process);
  for (const int way : {0, 1}) {
    CAPTURE(way);
    CHECK(process.call([way](NodeState&) {
      const GpuMemory memory = allocate_gpu_memory(0, vmm_chunk_bytes);
      cuda::Stations stations(0);
      Registry registry;
      const RegionId region = registry.add(enroll(memory.bytes(), nullptr, stations));
      registry.open_window(1, 1, {{region, 0, memory.size()}});
      Bytes bytes(1000);
      const Pieces pieces = start_of(region, bytes.size());
      Access access(registry, pieces, 1, 1);
      Gate gate(incoming_stream(registry, region));
      cuda::Scatterer scatterer;
      scatterer.start(access);
      fill(scatterer.space(), 1);
      scatterer.filled(bytes.size());

      auto taken = std::async(std::launch::async, [&] {
        if (way == 0) registry.close_window(1).wait();
        if (way == 1) registry.remove(region);
        copy_memory(bytes, memory.bytes().first(bytes.size()));
      });
      const bool waited = taken.wait_for(50ms) == std::future_status::timeout;
      registry.open_window(2, 1, {});  // The registry is not locked meanwhile.
      gate.open();
      taken.get();
      return waited && holds(bytes, 1);
    }));
  }
}

TEST_CASE("a source that was taken back during a pull never counts as landed") {
  Node source(Transport::cuda, 100ms);
  Node target(Transport::cuda);
  REQUIRE(source.write(target, block_to_vmm) == Outcome());
  CHECK(target.notifications() == 1);
  target.hold_incoming();
  source.start(target, block_to_vmm);
  source.call([](NodeState& state) { state.pools[block].region.reset(); });
  target.open_gate();
  CHECK(source.finish().status == Status::cancelled);
  CHECK(target.notifications() == 0);
}

// The double aborts if a block is freed while a peer has it open.
TEST_CASE("a cudaMalloc block may be freed once it is unregistered") {
  enum class End : std::uint8_t { stays, closes, dies };
  const End end = GENERATE(End::stays, End::closes, End::dies);
  Node source(Transport::cuda, 10 * patience);
  Node target(Transport::cuda);
  REQUIRE(source.write(target, block_to_vmm) == Outcome());
  if (end == End::dies) target.kill();
  if (end == End::closes) source.call([](NodeState& state) { state.engine.reset(); });
  CHECK_NOTHROW(source.call([](NodeState& state) { state.pools.clear(); }));
}

TEST_CASE("unregistering outwaits an importer that is paused") {
  Node source(Transport::cuda, 1ms);
  Node target(Transport::cuda);
  REQUIRE(source.write(target, block_to_vmm) == Outcome());
  target.pause();
  CHECK(source.call([](NodeState& state) {
    state.freeing = std::async(std::launch::async, [&state] { state.pools.clear(); });
    return state.freeing.wait_for(100ms) == std::future_status::timeout;
  }));
  target.resume();
  CHECK_NOTHROW(source.call([](NodeState& state) { state.freeing.get(); }));
}

TEST_CASE("a room's rows are not read before the producer's stream has written them", "[transports]") {
  const Transport transport = EACH_GPU_TRANSPORT();
  constexpr std::uint32_t hidden = 1024;
  constexpr std::uint64_t rows = 64;
  constexpr std::uint64_t bytes = rows * hidden * 2;
  Node encoder(transport);
  Node prefill(transport);
  const std::string url = encoder.call([](NodeState& state) {
    state.server.emplace(BootstrapConfig{.listen = "127.0.0.1:0", .embedded = true});
    state.sender.emplace(*state.engine, SenderConfig{state.server->url()});
    return state.server->url();
  });
  prefill.call([](NodeState& state) {
    state.receiver.emplace(
        *state.engine, EmbeddingReceiverConfig{.pool = {state.pools[vmm].region, bytes}, .hidden = hidden});
  });

  for (const RoomId room : {1, 2}) {
    prefill.wipe_all();
    prefill.call(
        [room](NodeState& state, const std::string& server) {
          const EmbeddingItem item{0, server, room, rows};
          state.receiver->stage(room, {&item, 1});
        },
        url);
    const bool early = encoder.call([room](NodeState& state) {
      const cuda::Stream producer(cuda::open_gpu(0));
      const cuda::Event produced(producer.gpu());
      state.pools[block].put(guards());
      state.gate.emplace(producer);
      producer.copy(state.pools[block].bytes.data(), state.pools[vmm].bytes.data(), bytes);
      produced.record(producer);
      const Ready ready = room == 1 ? ready_after_stream(*state.engine, 0, producer.handle())
                                    : ready_after_event(*state.engine, 0, produced.handle(),
                                                        std::make_shared<cuda::Event>(produced));
      std::ignore = state.sender->begin(room);
      state.sender->send({.room = room,
                          .source = state.pools[block].region,
                          .rows = rows,
                          .hidden = hidden,
                          .ready = ready});
      return state.sender->wait(100ms) || ready.is_set();
    });
    CHECK_FALSE(early);
    CHECK(prefill.got({}));

    encoder.open_gate();
    CHECK(encoder.call([](NodeState& state) {
      state.sender->wait(patience);
      return state.sender->concluded().at(0).outcome;
    }) == Outcome());
    CHECK(prefill.call([](NodeState& state) {
      const SlotId slot = state.receiver->settle(state.receiver->poll()).items.at(0).slot.value();
      const Bytes pool = state.pools[vmm].fetch();
      return holds(std::span(pool).subspan(slot * bytes, bytes), vmm) &&
             untouched(std::span(pool).subspan((slot + 1) * bytes));
    }));
  }
}

}  // namespace
}  // namespace kvferry::test
