#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>

#include "kvferry/detail/grant.hpp"
#include "support/descriptor.hpp"

namespace kvferry {

/// Longer waits are cut to this, so that no sum of times wraps.
inline constexpr std::chrono::milliseconds for_ever = std::chrono::years(10);

Clock::time_point deadline_after(std::chrono::milliseconds timeout);

/// A flag that threads can spin on, sleep on or poll. It must outlive every call of set().
class Event {
 public:
  void set();
  void reset();
  [[nodiscard]] bool is_set() const { return set_.load(std::memory_order_acquire); }
  /// False at the deadline.
  bool sleep_until(Clock::time_point deadline);
  /// Readable while set. Made on first use, so that others pay no system calls. Throws Error.
  int descriptor();

 private:
  std::atomic<bool> set_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  Descriptor descriptor_;
};

}  // namespace kvferry
