#include "kit/gpu_limits.hpp"

#include <algorithm>

#include "kit/timing.hpp"
#include "kvferry/gpu.hpp"

namespace kvferry::tools {
namespace {

double copy_seconds(std::span<std::byte> to, std::span<const std::byte> from) {
  constexpr int repeats = 15;
  copy_memory(to, from);
  Samples seconds;
  for (int i = 0; i < repeats; ++i) seconds.time([&] { copy_memory(to, from); });
  return seconds.median();
}

}  // namespace

double device_copy_seconds(std::span<const std::byte> pool, std::uint64_t bytes) {
  return copy_seconds(allocate_gpu_memory(0, bytes).bytes(), pool.first(bytes));
}

double bus_seconds(std::span<const std::byte> pool, std::uint64_t bytes) {
  const GpuMemory pinned = allocate_pinned_memory(0, bytes);
  const double to_host = copy_seconds(pinned.bytes(), pool.first(bytes));
  return std::max(to_host, copy_seconds(allocate_gpu_memory(0, bytes).bytes(), pinned.bytes()));
}

}  // namespace kvferry::tools
