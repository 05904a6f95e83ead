#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <mutex>

#include "transport/cuda/pending.hpp"

namespace kvferry::cuda {

/// Holds what stopped transfers have in use until their kernels end, so that no thread waits for a GPU. Any
/// thread may call, with no mutex held.
class Stragglers {
 public:
  /// Calls and destroys `then` once `kernels` are over: now, or in a later sweep().
  void keep(Pending kernels, std::function<void()> then);
  void sweep();
  [[nodiscard]] bool any() const { return any_.load(std::memory_order_acquire); }

 private:
  struct Straggler {
    Pending kernels;
    std::function<void()> then;
  };

  std::mutex mutex_;
  std::list<Straggler> kept_;
  std::atomic<bool> any_ = false;
};

}  // namespace kvferry::cuda
