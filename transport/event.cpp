#include "transport/event.hpp"

#include <sys/eventfd.h>

#include <algorithm>

namespace kvferry {

Clock::time_point deadline_after(std::chrono::milliseconds timeout) {
  return Clock::now() + std::clamp(timeout, {}, for_ever);
}

void Event::set() {
  {
    const std::lock_guard lock(mutex_);
    if (set_.exchange(true)) return;
    if (descriptor_) eventfd_write(descriptor_.get(), 1);
  }
  changed_.notify_all();
}

void Event::reset() {
  const std::lock_guard lock(mutex_);
  eventfd_t count = 0;
  if (set_.exchange(false) && descriptor_) eventfd_read(descriptor_.get(), &count);
}

bool Event::sleep_until(Clock::time_point deadline) {
  // Built for glibc before 2.30, the wait converts to the system's clock, where the largest time overflows.
  deadline = std::min(deadline, deadline_after(for_ever));
  std::unique_lock lock(mutex_);
  return changed_.wait_until(lock, deadline, [this] { return is_set(); });
}

int Event::descriptor() {
  const std::lock_guard lock(mutex_);
  if (!descriptor_) {
    descriptor_ =
        Descriptor(eventfd(is_set() ? 1 : 0, EFD_CLOEXEC | EFD_NONBLOCK), "make an event descriptor");
  }
  return descriptor_.get();
}

}  // namespace kvferry
