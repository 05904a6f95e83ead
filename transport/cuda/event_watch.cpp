#include "transport/cuda/event_watch.hpp"

#include <sys/timerfd.h>
#include <unistd.h>

#include "kvferry/outcome.hpp"
#include "support/log.hpp"

namespace kvferry::cuda {

void EventWatch::run_timer(bool on) const {
  constexpr long period_nanoseconds = 100'000;
  const timespec period{0, on ? period_nanoseconds : 0};
  const itimerspec setting{period, period};
  timerfd_settime(timer_.get(), 0, &setting, nullptr);
}

void EventWatch::watch(Reactor& reactor, Event event, std::function<void()> then) {
  if (event.done()) return then();
  const std::lock_guard lock(mutex_);
  if (!timer_) {
    Descriptor timer(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK), "make a timer");
    reactor.watch(*this, timer.get());
    timer_ = std::move(timer);
  }
  if (watched_.empty()) run_timer(true);
  watched_.push_back({std::move(event), std::move(then)});
}

Step EventWatch::drive(bool /*arm*/) {
  if (!take_signal()) return Step::idle;
  std::list<Watched> reached;
  std::list<Watched> lost;
  std::unique_lock lock(mutex_);
  std::uint64_t expiries = 0;
  std::ignore = read(timer_.get(), &expiries, sizeof expiries);  // Or it would raise no further event.
  for (auto next = watched_.begin(); next != watched_.end();) {
    const auto entry = next++;
    try {
      if (entry->event.done()) reached.splice(reached.end(), watched_, entry);
    } catch (const Error& error) {
      log::warning("a source will never be ready: {}", error.what());
      lost.splice(lost.end(), watched_, entry);
    }
  }
  if (watched_.empty()) run_timer(false);
  lock.unlock();
  for (const Watched& entry : reached) entry.then();
  return reached.empty() ? Step::idle : Step::worked;
}

}  // namespace kvferry::cuda
