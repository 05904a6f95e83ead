// What concerns only GPUs and NCCL.
#include "transport/cuda/nccl.hpp"

#include "engine/fanout/tier.hpp"
#include "support/library.hpp"
#include "transport/cuda/gate.hpp"

namespace kvferry::test {
namespace {

cuda::Stream borrowed_stream(const Rank& rank) {
  return {cuda::open_gpu(*rank.gpu), static_cast<CUstream>(rank.config.nccl->borrowed->stream)};
}

// NCCL connects on first use, and that and our first tables can wait for the whole GPU.
void warm_up(Rank& rank) {
  rank.form();
  Trial().run(rank);
}

TEST_CASE("on a borrowed stream, a fan-out has landed only when the stream has run it") {
  run({.back_end = BackEnd::borrowed_nccl, .size = 2}, [](Rank& rank) {
    warm_up(rank);
    Tier tier(rank, "kv", {});
    if (rank.number == 0) tier.fill(1);
    Gate gate(borrowed_stream(rank));
    const GroupCompletion completion = rank.group->broadcast(Trial().broadcast(rank));
    expect(!completion.poll() && completion.memory_held());
    rank.meet();
    gate.open();
    expect(completion.wait(), Status::landed);
    expect(!completion.memory_held() && Trial().landed_in(tier, rank));
  });
}

TEST_CASE("memory that is unregistered under a borrowed stream fails the fan-out, and stays held") {
  run({.back_end = BackEnd::borrowed_nccl, .size = 2}, [](Rank& rank) {
    warm_up(rank);
    Tier tier(rank, "kv", {});
    Gate gate(borrowed_stream(rank));
    const GroupCompletion completion = rank.group->broadcast(Trial().broadcast(rank));
    rank.meet();
    if (rank.number == 0) tier.region.reset();
    expect(completion.wait(), Status::cancelled, {"rank 0", "unregistered"});
    expect(completion.memory_held());
    rank.meet();
    gate.open();
    expect(eventually([&] { return !completion.memory_held(); }));
    expect(completion.wait(), Status::cancelled);
    rank.meet();
  });
}

TEST_CASE("a group can be destroyed while the framework's own work is stuck on its borrowed stream") {
  run({.back_end = BackEnd::borrowed_nccl, .size = 2}, [](Rank& rank) {
    warm_up(rank);
    Gate gate(borrowed_stream(rank));
    const cuda::Event behind_the_gate(borrowed_stream(rank).gpu());
    behind_the_gate.record(borrowed_stream(rank));
    rank.group.reset();
    expect(!behind_the_gate.done());
    rank.meet();
    gate.open();
    std::_Exit(0);  // The group's buffers are kept for good, which the double would report at exit.
  });
}

TEST_CASE("NCCL calls follow the bytes, not the blocks and layers, and the calling thread makes them") {
  const auto counter = [] {
    return reinterpret_cast<long (*)()>(Library(cuda::nccl_library).find("kvferry_double_broadcasts"));
  };
  if (status_of_child([&] { return counter() == nullptr ? 1 : 0; }) != 0) {
    WARN("skipped: only the double counts calls");
    return;
  }
  run({.back_end = BackEnd::owned_nccl, .size = 2}, [&](Rank& rank) {
    rank.config.nccl->buffer_bytes = 1 << 20;
    rank.form();
    Trial{{.layers = 32, .blocks = 128, .block_bytes = 256}}.run(rank);
    expect(counter()() == 1);
    Trial{{.layers = 32, .blocks = 128, .block_bytes = 768}}.run(rank);
    expect(counter()() == 1 + 3);
  });
}

TEST_CASE("a cache that was remapped is refused until it is registered again") {
  run(EACH_NODE(), [](Rank& rank) {
    Group& group = rank.form();
    const Trial trial{{.layers = 1, .blocks = 2, .block_bytes = 1 << 20}};
    const GpuMemory pool = allocate_gpu_memory(*rank.gpu, trial.shape.bytes(), trial.shape.bytes() / 2);
    Region region;
    const auto register_pool = [&] {
      region = rank.engine.register_memory(pool.data(), pool.size());
      group.register_cache("kv", trial.shape.layout(region));
    };
    const auto broadcast = [&] {
      Outcome outcome;
      const Outcome thrown = thrown_by([&] { outcome = group.broadcast(trial.broadcast(rank)).wait(); });
      return thrown.landed() ? outcome : thrown;
    };
    register_pool();
    expect(broadcast(), Status::landed);
    if (rank.last()) remap(cuda::open_gpu(*rank.gpu), pool.bytes().last(pool.size() / 2));
    expect(broadcast(), Status::failed, {"remapped"});
    register_pool();
    expect(broadcast(), Status::landed);
  });
}

TEST_CASE("ranks whose NCCL settings differ, or do not fit the communicator, form no group") {
  run({.back_end = BackEnd::borrowed_nccl, .size = 2}, [](Rank& rank) {
    const auto forming = [&](auto change) {
      GroupConfig config = rank.config;
      change(config);
      return thrown_by([&] { const Group group(rank.engine, config); });
    };
    expect(forming([](GroupConfig& c) { c.rank = 1 - c.rank; }), Status::invalid_argument, {"is rank"});
    expect(forming([](GroupConfig& c) { c.nccl->borrowed->communicator = nullptr; }),
           Status::invalid_argument);
    expect(forming([](GroupConfig& c) { c.nccl->buffer_bytes = 1; }), Status::invalid_argument, {"buffer"});
    expect(forming([](GroupConfig& c) { c.nccl->device = 999; }), Status::unavailable, {"no GPU 999"});
    expect(forming([](GroupConfig& c) { c.nccl->buffer_bytes <<= c.rank; }), Status::mismatch, {"buffer"});
    expect(forming([](GroupConfig& c) { c.nccl = c.rank == 0 ? c.nccl : std::nullopt; }), Status::mismatch,
           {"host back end"});
    warm_up(rank);
  });
}

TEST_CASE("NCCL's own refusal ends the forming of a group") {
  run({.back_end = BackEnd::owned_nccl, .size = 2}, [](Rank& rank) {
    unsetenv("NCCL_HOSTID");
    rank.config.nccl->device = 0;
    expect(thrown_by([&] { rank.form(); }), Status::failed, {"NCCL", "invalid usage"});
  });
}

}  // namespace
}  // namespace kvferry::test
