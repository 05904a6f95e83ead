#include "transport/cuda/stragglers.hpp"

#include <utility>

namespace kvferry::cuda {

void Stragglers::keep(Pending kernels, std::function<void()> then) {
  if (kernels.over()) return then();
  const std::lock_guard lock(mutex_);
  kept_.push_back({std::move(kernels), std::move(then)});
  any_ = true;
}

void Stragglers::sweep() {
  std::list<Straggler> over;
  std::unique_lock lock(mutex_);
  for (auto next = kept_.begin(); next != kept_.end();) {
    const auto entry = next++;
    if (entry->kernels.over()) over.splice(over.end(), kept_, entry);
  }
  any_ = !kept_.empty();
  lock.unlock();
  for (const Straggler& straggler : over) straggler.then();
}

}  // namespace kvferry::cuda
