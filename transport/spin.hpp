#pragma once

#include <atomic>
#include <chrono>

namespace kvferry {

/// The cores that this process may really use, within its affinity and its cgroup's quota.
int usable_cores();

/// Learns whether spinning pays. No fixed time works: what saves a wake-up on a free core doubles the
/// latency on a shared one, where it keeps the peer from running.
class Spin {
 public:
  /// How long to go on polling after the last work.
  std::chrono::nanoseconds budget();
  /// Work came while spinning.
  void paid() { misses_.store(0, std::memory_order_relaxed); }
  /// The budget ran out.
  void wasted() { misses_.fetch_add(1, std::memory_order_relaxed); }

  /// Tells the core that this is a spin loop.
  static void relax();

 private:
  const bool allowed_ = usable_cores() > 1;
  std::atomic<unsigned> misses_ = 0;
};

}  // namespace kvferry
