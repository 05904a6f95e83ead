#pragma once

#include <algorithm>
#include <deque>
#include <iterator>
#include <vector>

#include "bootstrap/protocol.hpp"

namespace kvferry::bootstrap {

/// Takes the oldest entries, as many as one message holds.
template <class Queue>
std::vector<typename Queue::value_type> take_batch(Queue& queue) {
  const auto count = static_cast<std::ptrdiff_t>(std::min(queue.size(), max_rooms_per_message));
  const auto end = std::next(queue.begin(), count);
  std::vector batch(std::make_move_iterator(queue.begin()), std::make_move_iterator(end));
  queue.erase(queue.begin(), end);
  return batch;
}

/// Outcomes on their way to a server. They stay until it has confirmed them.
class Outbox {
 public:
  /// Drops the oldest when the server has been away for long; their latecomers time out instead.
  void add(Ended ended) {
    if (queued_.size() == capacity) queued_.pop_front();
    queued_.push_back(std::move(ended));
  }

  /// What to send next: the same until confirm().
  const std::vector<Ended>& batch() {
    if (sent_.empty()) sent_ = take_batch(queued_);
    return sent_;
  }

  void confirm() { sent_.clear(); }
  [[nodiscard]] bool empty() const { return sent_.empty() && queued_.empty(); }

 private:
  static constexpr std::size_t capacity = 65536;

  std::deque<Ended> queued_;
  std::vector<Ended> sent_;
};

}  // namespace kvferry::bootstrap
