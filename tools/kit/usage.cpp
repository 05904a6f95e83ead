#include "kit/usage.hpp"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <ctime>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <thread>

#include "kit/deadline.hpp"

namespace kvferry::tools {
namespace {

// Reads on to a line such as "VmRSS:  1234 kB".
std::optional<std::uint64_t> next_size(std::istream& file, std::string_view key) {
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return std::stoull(line.substr(key.size())) * 1024;
  }
  return std::nullopt;
}

std::uint64_t own_size(std::string_view key) {
  std::ifstream status("/proc/self/status");
  return next_size(status, key).value_or(0);
}

std::uint64_t resident_in_peer_pools(std::span<const std::byte> own_pool) {
  const auto own = reinterpret_cast<std::uintptr_t>(own_pool.data());
  std::uint64_t total = 0;
  std::ifstream maps("/proc/self/smaps");
  for (std::string line; std::getline(maps, line);) {
    std::uintptr_t start = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    std::string access;
    std::istringstream(line) >> std::hex >> start >> dash >> end >> access;
    const bool shared = dash == '-' && access.ends_with('s');
    if (shared && end - start >= own_pool.size() && (own < start || own >= end)) {
      total += next_size(maps, "Rss:").value_or(0);
    }
  }
  return total;
}

}  // namespace

std::uint64_t available_memory() {
  std::ifstream info("/proc/meminfo");
  return next_size(info, "MemAvailable:").value_or(std::numeric_limits<std::uint64_t>::max());
}

std::uint64_t heap_in_use() {
#if __GLIBC_PREREQ(2, 33)
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
#else  // The wheel's glibc, whose counts wrap at 4 GiB.
  const struct mallinfo heap = mallinfo();
  return static_cast<std::uint32_t>(heap.uordblks) + static_cast<std::uint32_t>(heap.hblkhd);
#endif
}

std::uint64_t MemoryMeter::resident() { return own_size("VmRSS:"); }

std::uint64_t MemoryMeter::peak(std::span<const std::byte> own_pool) const {
  const std::uint64_t others = others_ + resident_in_peer_pools(own_pool);
  return std::max(own_size("VmHWM:"), others) - others;
}

std::uint64_t idle_cpu_microseconds() {
  std::this_thread::sleep_for(std::chrono::milliseconds(100));  // The last transfer's spinning is not idling.
  const std::clock_t cpu_before = std::clock();
  const Clock::time_point start = Clock::now();
  std::this_thread::sleep_for(std::chrono::seconds(1));
  const double cpu_seconds = static_cast<double>(std::clock() - cpu_before) / CLOCKS_PER_SEC;
  return static_cast<std::uint64_t>(1e6 * cpu_seconds / seconds_since(start));
}

}  // namespace kvferry::tools
