// The double must catch mistakes, or passing on it would mean nothing.
#include <csignal>

#include "common/catch.hpp"
#include "gpu_test.hpp"
#include "peer.hpp"

namespace kvferry::test {

TEST_CASE("the double ends a process that does what CUDA leaves undefined") {
  CHECK(Peer("touch").finish() != 0);  // A sanitizer turns the signal into a status of its own.
  CHECK(Peer("leak").finish() == 128 + SIGABRT);
  CHECK(Peer("null-stream").finish() == 128 + SIGABRT);
}

TEST_CASE("the double faults a kernel that strays") {
  CHECK(Peer("no-access").finish() == 2);
  CHECK(Peer("overrun").finish() == 2);
}

TEST_CASE("the double needs a context, the granularity and each function's own version") {
  const cuda::Driver& driver = cuda::driver();
  const cuda::Gpu& opened = gpu();
  CUdeviceptr address = 0;
  CHECK(driver.cuMemAlloc(&address, 64) == CUDA_ERROR_INVALID_CONTEXT);
  const cuda::CurrentContext current(opened);
  CHECK(driver.cuMemAddressReserve(&address, 4096, 0, 0, 0) == CUDA_ERROR_INVALID_VALUE);
  CHECK(cuda::find_driver_function("cuMemAlloc", 2000) == nullptr);
  CHECK(cuda::find_driver_function("cuMemAlloc", 13000) == nullptr);
}

}  // namespace kvferry::test
