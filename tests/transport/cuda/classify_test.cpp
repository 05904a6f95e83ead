#include "transport/cuda/classify.hpp"

#include "common/catch.hpp"
#include "gpu_test.hpp"
#include "peer.hpp"

namespace kvferry::test {

using cuda::classify;
using cuda::MemoryKind;

TEST_CASE("classifying neither loads nor initialises the driver, and makes no context") {
  CHECK(Peer("classify").finish() == 0);
}

TEST_CASE("a GPU that does not exist is named") {
  const Outcome outcome = thrown_by([] { cuda::open_gpu(4096); });
  CHECK(outcome.status == Status::unavailable);
  CHECK(mentions(outcome.reason, "GPU 4096"));
}

TEST_CASE("host memory is told from pinned memory") {
  const GpuMemory pinned = cuda::allocate_pinned(gpu(), 8192);
  const std::vector<std::byte> host(8192);
  CHECK(classify(host).kind == MemoryKind::host);
  CHECK(classify({}).kind == MemoryKind::host);
  CHECK(classify(pinned.bytes().subspan(100)).kind == MemoryKind::pinned);
  CHECK(classify({pinned.data(), std::size_t{1} << 36U}).kind == MemoryKind::host);
  CHECK(cuda::mapped_address(gpu(), pinned.data() + 100) == cuda::address_of(pinned.data() + 100));
}

TEST_CASE("a range within a cudaMalloc block names the block, and notices when it is replaced") {
  GpuMemory memory = cuda::allocate_device(gpu(), 10'000);
  const cuda::MemoryFacts facts = classify(memory.bytes().subspan(300, 5000));
  REQUIRE(facts.kind == MemoryKind::device);
  CHECK(facts.gpu->uuid == gpu().uuid);
  CHECK_FALSE(facts.vmm);
  CHECK(facts.handle_kinds == std::vector{HandleKind::legacy_ipc});
  REQUIRE(facts.blocks.size() == 1);
  CHECK(facts.blocks[0].address == cuda::address_of(memory.data()));
  CHECK(cuda::unchanged(gpu(), facts.blocks));

  memory.reset();
  memory = cuda::allocate_device(gpu(), 10'000);
  CHECK_FALSE(cuda::unchanged(gpu(), facts.blocks));

  CUcontext left_current = nullptr;
  DRIVER_FUNCTION(cuCtxGetCurrent, 4000)(&left_current);
  CHECK(left_current == nullptr);
}

TEST_CASE("a VMM range names the chunks that it touches, and is refused across a gap") {
  const GpuMemory memory = allocate_gpu_memory(0, 4 * chunk_bytes, chunk_bytes);
  const std::uint64_t start = cuda::address_of(memory.data());
  const cuda::MemoryFacts facts = classify(memory.bytes().subspan(2 * chunk_bytes - 1, 2));
  CHECK(facts.vmm);
  REQUIRE(facts.blocks.size() == 2);
  CHECK(facts.blocks[0].address == start + chunk_bytes);
  CHECK(facts.blocks[1].size == chunk_bytes);

  const cuda::CurrentContext current(gpu());
  REQUIRE(cuda::driver().cuMemUnmap(start + 2 * chunk_bytes, chunk_bytes) == CUDA_SUCCESS);
  CHECK(thrown_by([&] { classify(memory.bytes()); }).status == Status::invalid_argument);
  CHECK_FALSE(cuda::unchanged(gpu(), facts.blocks));
}

TEST_CASE("managed memory is refused with the cause") {
  const cuda::CurrentContext current(gpu());
  CUdeviceptr address = 0;
  REQUIRE(DRIVER_FUNCTION(cuMemAllocManaged, 6000)(&address, 4096, CU_MEM_ATTACH_GLOBAL) == CUDA_SUCCESS);
  CHECK(mentions(thrown_by([&] { classify({cuda::pointer_to(address), 4096}); }).reason, "managed memory"));
  cuda::driver().cuMemFree(address);
}

}  // namespace kvferry::test
