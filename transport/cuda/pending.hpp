#pragma once

#include <memory>
#include <vector>

namespace kvferry::cuda {

class Event;
class Queue;

/// GPU work that was launched and may not have ended. Not thread-safe.
class Pending {
 public:
  /// `other` is the newer.
  void add(const Pending& other);
  /// Either may be the newer.
  void join(const Pending& other) { marks_.insert(marks_.end(), other.marks_.begin(), other.marks_.end()); }
  /// Does not block. Throws Error if the GPU has faulted.
  [[nodiscard]] bool done();
  /// The same, but never throws: a GPU that has faulted runs nothing more.
  [[nodiscard]] bool over() const;
  /// Until over().
  void wait() {
    if (!marks_.empty()) wait_for_marks();
  }

 private:
  friend class Queue;

  // A queue runs in order, so its newest event stands for the others.
  struct Mark {
    const Queue* queue;
    std::shared_ptr<const Event> event;
  };

  void add(const Mark& mark);
  void wait_for_marks();

  std::vector<Mark> marks_;
};

}  // namespace kvferry::cuda
