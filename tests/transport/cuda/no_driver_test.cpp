#include <dlfcn.h>

#include "common/catch.hpp"
#include "kvferry/engine.hpp"
#include "kvferry/vmm.hpp"

namespace kvferry::test {

TEST_CASE("a missing driver is named, and host memory needs none") {
  const std::vector<std::byte> host(64);
  CHECK(handle_kinds(host).empty());
  if (dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) {
    WARN("skipped: this machine has a CUDA driver");
    return;
  }
  for (const Outcome& outcome : {thrown_by([] { allocate_gpu_memory(0, 64); }),
                                 thrown_by([] { const Engine engine({.transport = Transport::cuda}); })}) {
    CHECK(outcome.status == Status::unavailable);
    CHECK(mentions(outcome.reason, "libcuda.so.1"));
  }
}

}  // namespace kvferry::test
