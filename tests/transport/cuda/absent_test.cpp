#include "common/catch.hpp"
#include "kvferry/vmm.hpp"
#include "transport/cuda/classify.hpp"

namespace kvferry::test {

TEST_CASE("a build without the toolkit takes host memory, and says what it lacks for the rest") {
  const std::vector<std::byte> host(64);
  CHECK(cuda::classify(host).kind == cuda::MemoryKind::host);
  const Outcome outcome = thrown_by([] { allocate_gpu_memory(0, 64); });
  CHECK(outcome.status == Status::unavailable);
  CHECK(mentions(outcome.reason, "CUDA toolkit"));
}

}  // namespace kvferry::test
