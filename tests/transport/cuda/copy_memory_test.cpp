#include "common/bytes.hpp"
#include "common/catch.hpp"
#include "kvferry/gpu.hpp"

namespace kvferry::test {
namespace {

TEST_CASE("copy_memory joins every kind of memory") {
  constexpr std::size_t size = (5 << 20) + 3;
  Bytes start(size);
  Bytes middle(size);
  Bytes end(size);
  fill(start, 1);
  const GpuMemory first = allocate_gpu_memory(0, size);
  const GpuMemory second = allocate_gpu_memory(0, size);
  const GpuMemory pinned = allocate_pinned_memory(0, size);

  copy_memory(middle, start);
  copy_memory(first.bytes(), middle);
  copy_memory(pinned.bytes(), first.bytes());
  copy_memory(second.bytes(), pinned.bytes());
  copy_memory(first.bytes(), end);
  copy_memory(first.bytes(), second.bytes());
  copy_memory(end, first.bytes());
  CHECK(holds(end, 1));
  CHECK(thrown_by([&] { copy_memory(end, first.bytes().first(1)); }).status == Status::invalid_argument);
}

}  // namespace
}  // namespace kvferry::test
