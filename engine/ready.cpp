#include "kvferry/ready.hpp"

#include <mutex>
#include <utility>
#include <vector>

namespace kvferry {

struct Ready::State {
  std::mutex mutex;
  bool set = false;
  std::vector<std::function<void()>> waiting;
};

Ready::Ready() : state_(std::make_shared<State>()) {}

void Ready::set() const {
  std::unique_lock lock(state_->mutex);
  state_->set = true;
  const auto waiting = std::exchange(state_->waiting, {});
  lock.unlock();
  for (const auto& callback : waiting) callback();
}

bool Ready::is_set() const {
  const std::lock_guard lock(state_->mutex);
  return state_->set;
}

void Ready::then(std::function<void()> callback) const {
  std::unique_lock lock(state_->mutex);
  if (!state_->set) return state_->waiting.push_back(std::move(callback));
  lock.unlock();
  callback();
}

}  // namespace kvferry
