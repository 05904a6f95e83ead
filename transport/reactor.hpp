// Who does an engine's work: the progress thread, or a caller that would otherwise sleep waiting for it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <unordered_map>
#include <vector>

#include "support/descriptor.hpp"
#include "transport/event.hpp"
#include "transport/spin.hpp"

namespace kvferry {

enum class Step : std::uint8_t {
  idle,       ///< There was nothing to do.
  contended,  ///< Another thread is driving.
  worked,
};

/// A lock that is only ever tried, so that lanes can call into one another and never deadlock.
class TryLock {
 public:
  bool try_lock() { return !held_.load(std::memory_order_relaxed) && !held_.exchange(true); }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

/// Something to drive. While it is hot it is polled; otherwise only Reactor::wake() or an event on one of
/// its descriptors brings it back.
class Task : public std::enable_shared_from_this<Task> {
 public:
  Task() = default;
  Task(const Task&) = delete;
  Task& operator=(const Task&) = delete;
  virtual ~Task() = default;

  /// Does a short slice of work and never blocks or throws. Several threads may call it at once. With
  /// `arm`, it first makes sure that anything that happens later raises an event on a descriptor.
  virtual Step drive(bool arm) = 0;

 protected:
  /// Whether a descriptor has had an event since the last call.
  bool take_signal() { return signalled_.load(std::memory_order_relaxed) && signalled_.exchange(false); }

 private:
  friend class Reactor;
  std::atomic<bool> hot_ = false;
  std::atomic<bool> signalled_ = false;
  std::atomic<bool> worked_ = false;  // Since the last tick.
};

class Reactor {
 public:
  /// Deadlines are checked this often.
  static constexpr std::chrono::milliseconds tick_period{25};

  Reactor();
  Reactor(const Reactor&) = delete;
  Reactor& operator=(const Reactor&) = delete;
  ~Reactor();

  /// Starts the progress thread, on which `on_tick` runs.
  void start(std::function<void(Clock::time_point)> on_tick);
  void stop();

  /// Events are edge-triggered. The reactor keeps the task alive until unwatch(). Throws Error.
  void watch(Task& task, int descriptor, bool also_writable = false);
  void unwatch(int descriptor);
  /// Has the task driven soon. A task that stops with work left that it could do calls this too.
  void wake(Task& task);

  /// A caller that is about to wait. From construction on, the work is left to it and not to the progress
  /// thread, which saves two wake-ups for each call.
  class Waiter {
   public:
    explicit Waiter(Reactor& reactor);
    Waiter(const Waiter&) = delete;
    Waiter& operator=(const Waiter&) = delete;
    ~Waiter() { leave(false); }

    /// Drives tasks for as long as spinning pays, then sleeps. False at the deadline.
    bool wait(Event& event, Clock::time_point deadline = Clock::time_point::max());

   private:
    void leave(bool to_sleep);

    Reactor& reactor_;
    bool driving_ = false;
    bool back_to_back_ = false;
  };

  bool wait(Event& event, Clock::time_point deadline = Clock::time_point::max()) {
    return event.is_set() || Waiter(*this).wait(event, deadline);
  }

 private:
  using Tasks = std::vector<std::shared_ptr<Task>>;
  enum class State : std::uint8_t { running, napping, parked };

  void run(const std::function<void(Clock::time_point)>& on_tick);
  /// Polls until `done(now)`, or returns false when spinning has stopped paying.
  template <class Done>
  bool spin(Spin& policy, Done done);
  /// True if there is work.
  bool sleep(State state, Clock::time_point until);
  void rouse();
  bool poll(Clock::time_point now);
  bool collect_events();
  void heat(Task& task);
  void cool(bool only_unused);
  std::shared_ptr<const Tasks> hot_tasks();

  Descriptor epoll_;
  Descriptor bell_;
  const int max_waiters_;
  Spin thread_spin_;
  Spin waiter_spin_;

  std::mutex mutex_;
  std::unordered_map<int, std::shared_ptr<Task>> watched_;
  std::shared_ptr<const Tasks> hot_;

  std::atomic<int> waiters_ = 0;
  std::atomic<bool> wanted_ = false;  // A task was woken and has not been driven since.
  std::atomic<State> state_ = State::running;
  std::atomic<Clock::time_point> last_left_{};
  std::atomic<Clock::time_point> last_collected_{};
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace kvferry
