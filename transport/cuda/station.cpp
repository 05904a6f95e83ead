#include "transport/cuda/station.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <thread>

#include "support/log.hpp"
#include "transport/cuda/direct.hpp"

namespace kvferry::cuda {

void Pending::add(const Mark& mark) {
  const auto found = std::ranges::find(marks_, mark.queue, &Mark::queue);
  if (found == marks_.end()) return marks_.push_back(mark);
  *found = mark;
}

void Pending::add(const Pending& other) {
  for (const Mark& mark : other.marks_) add(mark);
}

bool Pending::done() {
  while (!marks_.empty() && marks_.back().event->done()) marks_.pop_back();
  return marks_.empty();
}

bool Pending::over() const {
  return std::ranges::all_of(marks_, [](const Mark& mark) { return mark.event->over(); });
}

void Pending::wait_for_marks() {
  while (!over()) std::this_thread::sleep_for(std::chrono::microseconds(50));
  marks_.clear();
}

// Allocating is slow, and fails on a full GPU. A pull has two tables for each part under way.
Queue::Queue(const Gpu& gpu) : mover_(Stream(gpu)) {
  constexpr std::size_t table_bytes = 128 << 10;  // Holds a part's spans, or some 30,000 pages.
  mover_.reserve(2 * staging_depth, table_bytes);
}

std::shared_ptr<const Event> Queue::spare_event() {
  for (std::size_t tries = events_.size(); tries > 0; --tries) {
    next_event_ = (next_event_ + 1) % events_.size();
    if (events_[next_event_].use_count() == 1) return events_[next_event_];
  }
  return events_.emplace_back(std::make_shared<const Event>(mover_.stream().gpu()));
}

void Queue::drain() {
  Pending all;
  try {
    run(all, [](Mover&) {});
  } catch (const Error& error) {
    log::write(log::Level::debug, error.what());
  }
  all.wait();
}

void PinnedPool::GiveBack::operator()(GpuMemory* buffer) const {
  const std::lock_guard lock(pool->mutex_);
  (buffer->size() == large_bytes ? pool->large_ : pool->small_).emplace_back(buffer);
}

PinnedPool::Lease PinnedPool::take(const Gpu& gpu) {
  std::unique_lock lock(mutex_);
  const bool large = !large_.empty() || budget_ >= large_bytes;
  auto& spare = large ? large_ : small_;
  if (spare.empty()) {
    if (large) budget_ -= large_bytes;
    lock.unlock();
    return {new GpuMemory(allocate_pinned(gpu, large ? large_bytes : small_bytes)), {this}};
  }
  Lease lease(spare.back().release(), {this});
  spare.pop_back();
  return lease;
}

Station::Station(const Gpu& device, PinnedPool& buffers)
    : gpu(device), pool(buffers), outgoing(device), incoming(device) {
  // Pinning is slow, so the first transfer in each direction finds its buffers in the pool.
  std::array<PinnedPool::Lease, 2 * staging_depth> first_peers;
  for (PinnedPool::Lease& lease : first_peers) lease = pool.take(gpu);
}

Station& Stations::open(const Gpu& gpu) {
  const std::lock_guard opening(opening_);
  if (Station* const station = find(gpu.ordinal)) return *station;
  auto station = std::make_unique<Station>(gpu, pool_);
  const std::lock_guard lock(mutex_);
  return *(stations_[gpu.ordinal] = std::move(station));
}

void Stations::expect_nic_writes(const Gpu& gpu) {
  if (nic_writes(gpu) != NicWrites::ordered) unordered_ |= std::uint64_t{1} << gpu.ordinal;
}

Outcome Stations::flush(std::uint64_t gpus) {
  Outcome outcome;
  for (; gpus != 0; gpus &= gpus - 1) {
    try {
      cuda::flush_nic_writes(find(std::countr_zero(gpus))->gpu);
    } catch (const Error& error) {
      outcome = error.outcome();
    }
  }
  return outcome;
}

Station* Stations::find(int ordinal) {
  const std::lock_guard lock(mutex_);
  const auto found = stations_.find(ordinal);
  return found == stations_.end() ? nullptr : found->second.get();
}

}  // namespace kvferry::cuda
