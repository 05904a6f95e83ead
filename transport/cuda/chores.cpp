#include "transport/cuda/chores.hpp"

#include <chrono>
#include <utility>

namespace kvferry::cuda {

void Chores::post(const void* owner, std::function<void()> chore) {
  const std::lock_guard lock(mutex_);
  const auto [queue, is_new] = queues_.try_emplace(owner);
  queue->second.push_back(std::move(chore));
  if (!is_new) return;
  threads_.remove_if([](const std::future<void>& thread) {
    return thread.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  });
  threads_.push_back(std::async(std::launch::async, [this, owner] { serve(owner); }));
}

void Chores::serve(const void* owner) {
  while (true) {
    std::unique_lock lock(mutex_);
    auto& queue = queues_.at(owner);
    if (queue.empty()) return void(queues_.erase(owner));
    const std::function<void()> chore = std::move(queue.front());
    queue.pop_front();
    lock.unlock();
    chore();
  }
}

void Chores::wait() {
  while (true) {
    std::unique_lock lock(mutex_);
    const auto threads = std::exchange(threads_, {});
    lock.unlock();
    if (threads.empty()) return;
    for (const std::future<void>& thread : threads) thread.wait();
  }
}

}  // namespace kvferry::cuda
