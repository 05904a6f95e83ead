#include "transport/spin.hpp"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <thread>

namespace kvferry {

int usable_cores() {
  cpu_set_t allowed;
  long cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                   ? CPU_COUNT(&allowed)
                   : static_cast<long>(std::thread::hardware_concurrency());
  long quota = 0;
  long period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period)) {  // Else cgroup version 1.
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
  return static_cast<int>(std::max(cores, 1L));
}

std::chrono::nanoseconds Spin::budget() {
  // Longer than a sleeping peer takes to wake and answer, or two sleepers would never find their way back.
  constexpr std::chrono::nanoseconds full = std::chrono::microseconds(100);
  constexpr unsigned patience = 4;
  constexpr unsigned retry_every = 32;
  const unsigned misses = misses_.load(std::memory_order_relaxed);
  return allowed_ && (misses < patience || misses % retry_every == 0) ? full : std::chrono::nanoseconds(0);
}

void Spin::relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace kvferry
