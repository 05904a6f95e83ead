#include "common/bytes.hpp"
#include "common/catch.hpp"
#include "kvferry/gpu.hpp"
#include "kvferry/gpu_mover.hpp"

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

TEST_CASE("a GpuMover gathers pieces, and refuses what a kernel could not reach") {
  Bytes pageable(100);
  fill(pageable, 1);
  const GpuMemory pool = allocate_gpu_memory(0, pageable.size());
  const GpuMemory pinned = allocate_pinned_memory(0, 30);
  copy_memory(pool.bytes(), pageable);
  const Pieces pieces{.groups = {{.fields = 1, .spans = 2}}, .fields = {{}}, .spans = {{90, 10}, {3, 20}}};
  GpuMover mover(0);
  const GpuPieces uploaded = mover.upload(pieces, pool.bytes());
  mover.copy(pinned.bytes(), uploaded);
  mover.wait();
  CHECK(std::ranges::equal(pinned.bytes().first(10), std::span(pageable).subspan(90)));
  CHECK(std::ranges::equal(pinned.bytes().subspan(10), std::span(pageable).subspan(3, 20)));

  CHECK(thrown_by([&] { std::ignore = mover.upload(pieces, pool.bytes().first(99)); }).status ==
        Status::out_of_bounds);
  CHECK(mentions(thrown_by([&] { mover.copy(std::span(pageable).first(30), uploaded); }).reason, "pinned"));
  CHECK(mentions(thrown_by([&] { mover.copy(uploaded, pinned.bytes().first(29)); }).reason, "29 bytes"));
  CHECK(mentions(thrown_by([&] { GpuMover(0).copy(pinned.bytes(), uploaded); }).reason, "uploaded"));
}

}  // namespace
}  // namespace kvferry::test
