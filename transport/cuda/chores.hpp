#pragma once

#include <deque>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <mutex>

namespace kvferry::cuda {

/// Runs what is too slow for the progress thread, such as mapping GPU memory. Any thread may call.
class Chores {
 public:
  Chores() = default;
  Chores(const Chores&) = delete;
  Chores& operator=(const Chores&) = delete;
  ~Chores() { wait(); }

  /// Those of one owner run in order, on a thread that lives until it has no more. A chore must not throw.
  void post(const void* owner, std::function<void()> chore);
  /// Until there are none.
  void wait();

 private:
  void serve(const void* owner);

  std::mutex mutex_;
  std::map<const void*, std::deque<std::function<void()>>> queues_;
  std::list<std::future<void>> threads_;
};

}  // namespace kvferry::cuda
