#include <filesystem>

#include "engine/fanout/tier.hpp"
#include "kvferry/gpu.hpp"
#include "transport/cuda/gpu.hpp"

namespace kvferry::test {
namespace {

constexpr std::size_t chunk_bytes = 2 << 20;

auto open_files() { return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {}); }

// Each rank's memory holds the pattern of its number, and then takes a byte from the rank after it.
HandleKind share_and_check(Rank& rank, std::span<std::byte> mine) {
  Bytes bytes(mine.size());
  fill(bytes, rank.number);
  copy_memory(mine, bytes);
  SharedGpuMemory shared = rank.group->share_gpu_memory(mine);
  expect(shared.by_rank.size() == rank.node.size && shared.by_rank[rank.number].data() == mine.data());
  for (std::uint32_t owner = 0; owner < rank.node.size; ++owner) {
    bytes.resize(shared.by_rank[owner].size());
    copy_memory(bytes, shared.by_rank[owner].bytes());
    expect(!bytes.empty() && holds(bytes, owner));
  }
  rank.meet();
  copy_memory(shared.by_rank[(rank.number + 1) % rank.node.size].bytes().last(1), {&guard, 1});
  shared.by_rank.clear();
  rank.meet();
  copy_memory(std::span(bytes).first(1), mine.last(1));
  expect(bytes[0] == guard);
  return shared.kind;
}

TEST_CASE("one call maps every rank's chunks, by FABRIC handles if every rank has them") {
  const Ranks ranks = GENERATE(Ranks::processes, Ranks::threads);
  run({.ranks = ranks}, [](Rank& rank) {
    rank.form();
    const GpuMemory memory = allocate_gpu_memory(0, (1 + rank.number) * chunk_bytes, chunk_bytes);
    const HandleKind furthest = handle_kinds(memory.bytes()).front();
    expect(share_and_check(rank, memory.bytes()) == furthest);
    expect(share_and_check(rank, memory.bytes().subspan(100, memory.size() - 300)) == furthest);
  });
}

TEST_CASE("one rank without FABRIC handles makes all pass descriptors, and none stays open") {
  run({}, [](Rank& rank) {
    if (rank.last()) setenv("KVFERRY_DOUBLE_NO_IMEX", "1", 1);
    rank.form();
    const GpuMemory memory = allocate_gpu_memory(0, 3 * chunk_bytes, chunk_bytes);
    if (rank.last()) rank.board.flag = handle_kinds(memory.bytes()).front() == HandleKind::fabric;
    const HandleKind kind = share_and_check(rank, memory.bytes());
    expect(kind == (rank.board.flag ? HandleKind::fabric : HandleKind::posix_descriptor));
    const auto before = open_files();
    share_and_check(rank, memory.bytes());
    expect(open_files() == before);
    rank.meet();  // A rank that ends closes links.
  });
}

TEST_CASE("memory from cudaMalloc is shared too, and what one rank cannot share fails all") {
  run({}, [](Rank& rank) {
    Group& group = rank.form();
    const GpuMemory plain = cuda::allocate_device(cuda::open_gpu(0), chunk_bytes);
    const GpuMemory vmm = allocate_gpu_memory(0, chunk_bytes);
    Bytes host(64);
    const auto sharing = [&](std::span<std::byte> on_last_rank) {
      return thrown_by(
          [&] { std::ignore = group.share_gpu_memory(rank.last() ? on_last_rank : vmm.bytes()); });
    };
    expect(sharing(host), Status::invalid_argument, {"rank 2", "not GPU memory"});
    expect(sharing(plain.bytes()), Status::unavailable, {"no kind of handle"});
    expect(share_and_check(rank, plain.bytes()) == HandleKind::legacy_ipc);
  });
}

}  // namespace
}  // namespace kvferry::test
