#include "transport/reactor.hpp"

#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <span>

namespace kvferry {
namespace {

using namespace std::chrono_literals;

// While callers drive, the progress thread looks in this often, in case they have stopped coming.
constexpr auto nap_length = 500us;
// A caller that came back within this time will probably do so again.
constexpr auto back_to_back_gap = 20us;
// A spinning thread asks the kernel about cold tasks this often.
constexpr auto collect_period = 5us;

}  // namespace

Reactor::Reactor()
    : epoll_(epoll_create1(EPOLL_CLOEXEC), "make an epoll descriptor"),
      bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an event descriptor"),
      max_waiters_(std::clamp(usable_cores() / 2, 1, 4)),
      hot_(std::make_shared<Tasks>()) {}

Reactor::~Reactor() { stop(); }

void Reactor::start(std::function<void(Clock::time_point)> on_tick) {
  thread_ = std::thread([this, on_tick = std::move(on_tick)] { run(on_tick); });
  pthread_setname_np(thread_.native_handle(), "kvferry");
}

void Reactor::stop() {
  stopping_ = true;
  eventfd_write(bell_.get(), 1);
  if (thread_.joinable()) thread_.join();
}

void Reactor::watch(Task& task, int descriptor, bool also_writable) {
  {
    const std::lock_guard lock(mutex_);
    epoll_event event{.events = EPOLLIN | EPOLLRDHUP | EPOLLET, .data = {.fd = descriptor}};
    if (also_writable) event.events |= EPOLLOUT;
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) throw_errno("watch a descriptor");
    watched_[descriptor] = task.shared_from_this();
  }
  wake(task);
}

void Reactor::unwatch(int descriptor) {
  decltype(watched_)::node_type removed;  // Outlives the lock, because it may be the task's last owner.
  const std::lock_guard lock(mutex_);
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, descriptor, nullptr);
  removed = watched_.extract(descriptor);
}

void Reactor::wake(Task& task) {
  heat(task);
  wanted_ = true;
  if (waiters_ == 0) rouse();
}

void Reactor::rouse() {
  if (state_ != State::running && state_.exchange(State::running) != State::running) {
    eventfd_write(bell_.get(), 1);
  }
}

void Reactor::heat(Task& task) {
  if (task.hot_) return;
  const std::lock_guard lock(mutex_);
  if (task.hot_.exchange(true)) return;
  auto hot = std::make_shared<Tasks>(*hot_);
  hot->push_back(task.shared_from_this());
  hot_ = std::move(hot);
}

std::shared_ptr<const Reactor::Tasks> Reactor::hot_tasks() {
  const std::lock_guard lock(mutex_);
  return hot_;
}

// A task leaves the hot list before it is armed and driven once more, so no work can fall between the two.
void Reactor::cool(bool only_unused) {
  Tasks cooling;
  {
    const std::lock_guard lock(mutex_);
    if (hot_->empty()) return;
    auto staying = std::make_shared<Tasks>();
    for (const auto& task : *hot_) {
      const bool stays = task->worked_.exchange(false) && only_unused;
      task->hot_ = stays;
      (stays ? *staying : cooling).push_back(task);
    }
    hot_ = std::move(staying);
  }
  for (const auto& task : cooling) {
    if (task->drive(true) != Step::idle) wake(*task);
  }
}

bool Reactor::collect_events() {
  std::array<epoll_event, 64> events;  // NOLINT(*-member-init): the kernel fills it.
  const int count = epoll_wait(epoll_.get(), events.data(), static_cast<int>(events.size()), 0);
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(std::max(count, 0)))) {
    std::unique_lock lock(mutex_);
    const auto found = watched_.find(event.data.fd);
    if (found == watched_.end()) continue;
    const std::shared_ptr<Task> task = found->second;
    lock.unlock();
    task->signalled_ = true;
    heat(*task);
  }
  return count > 0;
}

bool Reactor::poll(Clock::time_point now) {
  if (now - last_collected_.load(std::memory_order_relaxed) >= collect_period) {
    last_collected_.store(now, std::memory_order_relaxed);
    collect_events();
  }
  if (wanted_) wanted_ = false;
  bool worked = false;
  const auto tasks = hot_tasks();
  for (const auto& task : *tasks) {
    if (task->drive(false) != Step::worked) continue;
    task->worked_.store(true, std::memory_order_relaxed);
    worked = true;
  }
  return worked;
}

template <class Done>
bool Reactor::spin(Spin& policy, Done done) {
  auto last_work = Clock::now();
  auto budget = policy.budget();
  bool spun = false;
  for (auto now = last_work; !done(now); now = Clock::now()) {
    if (poll(now)) {
      if (std::exchange(spun, false)) {
        policy.paid();
        budget = policy.budget();
      }
      last_work = Clock::now();
    } else if (now - last_work >= budget) {
      policy.wasted();
      return false;
    } else {
      spun = true;
      Spin::relax();
    }
  }
  return true;
}

void Reactor::run(const std::function<void(Clock::time_point)>& on_tick) {
  auto next_tick = Clock::now() + tick_period;
  const auto interrupted = [&](Clock::time_point now) { return waiters_ > 0 || now >= next_tick; };
  bool woken = false;
  while (!stopping_) {
    const auto now = Clock::now();
    if (now >= next_tick) {
      on_tick(now);
      cool(true);
      next_tick = Clock::now() + tick_period;
    }
    if (waiters_ > 0 || (!wanted_ && now - last_left_.load() < back_to_back_gap)) {
      woken = sleep(State::napping, now + nap_length);
    } else if ((!woken && hot_tasks()->empty()) || !spin(thread_spin_, interrupted)) {
      wanted_ = false;
      cool(false);
      woken = sleep(State::parked, next_tick);
    }
  }
}

// The state is published before the last look for work, and wakers look at it after leaving theirs.
bool Reactor::sleep(State state, Clock::time_point until) {
  state_ = state;
  const bool needed = state == State::parked ? !hot_tasks()->empty() : wanted_ && waiters_ == 0;
  std::array<pollfd, 2> watched{{{bell_.get(), POLLIN, 0}, {epoll_.get(), POLLIN, 0}}};
  if (needed) {
    std::this_thread::yield();  // The work may be in the hands of a thread that waits for this core.
  } else {
    const timespec timeout{0, std::max(until - Clock::now(), Clock::duration(0)).count()};
    ppoll(watched.data(), state == State::parked ? 2 : 1, &timeout, nullptr);
  }
  state_ = State::running;
  eventfd_t count = 0;
  if (watched[0].revents != 0) {
    eventfd_read(bell_.get(), &count);
    std::this_thread::yield();  // We may have taken the core from the call that rang, before it could return.
  }
  return (watched[1].revents != 0 && collect_events()) || needed;
}

Reactor::Waiter::Waiter(Reactor& reactor) : reactor_(reactor) {
  int waiters = reactor_.waiters_;
  while (waiters < reactor_.max_waiters_ && !driving_) {
    driving_ = reactor_.waiters_.compare_exchange_weak(waiters, waiters + 1);
  }
  back_to_back_ = Clock::now() - reactor_.last_left_.load() < back_to_back_gap;
}

bool Reactor::Waiter::wait(Event& event, Clock::time_point deadline) {
  const auto over = [&](Clock::time_point now) { return event.is_set() || now >= deadline; };
  if (driving_ && reactor_.spin(reactor_.waiter_spin_, over)) return event.is_set();
  leave(true);
  return event.sleep_until(deadline);
}

void Reactor::Waiter::leave(bool to_sleep) {
  if (!std::exchange(driving_, false)) return;
  reactor_.last_left_ = to_sleep ? Clock::time_point() : Clock::now();
  if (to_sleep || !back_to_back_) reactor_.wanted_ = true;
  if (--reactor_.waiters_ == 0 && (reactor_.wanted_ || reactor_.state_ == State::parked)) reactor_.rouse();
}

}  // namespace kvferry
