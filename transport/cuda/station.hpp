// What an engine keeps for the GPUs that it has regions on. Any thread. Throws Error.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "kvferry/outcome.hpp"
#include "transport/cuda/mover.hpp"
#include "transport/cuda/pending.hpp"

namespace kvferry::cuda {

/// A stream that all links share.
class Queue {
 public:
  explicit Queue(const Gpu& gpu);

  /// Calls `launch(Mover&)`, and adds what that launched to `pending`, even if it then throws.
  void run(Pending& pending, auto launch) {
    const std::lock_guard lock(mutex_);
    const std::shared_ptr<const Event> event = spare_event();
    pending.add({this, event});
    try {
      launch(mover_);
    } catch (const Error&) {
      event->record(mover_.stream());
      throw;
    }
    event->record(mover_.stream());
  }

  /// Waits for all that was launched so far. Never throws.
  void drain();

 private:
  std::shared_ptr<const Event> spare_event();

  std::mutex mutex_;
  Mover mover_;
  std::vector<std::shared_ptr<const Event>> events_;
  std::size_t next_event_ = 0;
};

/// Pinned buffers for staging. They are kept, since freeing one waits for the whole GPU.
class PinnedPool {
 public:
  static constexpr std::size_t large_bytes = 1 << 20;
  /// Handed out once the budget is spent, so that stalled peers slow the others but never stop them.
  static constexpr std::size_t small_bytes = 32 << 10;

  struct GiveBack {
    PinnedPool* pool;
    void operator()(GpuMemory* buffer) const;
  };
  using Lease = std::unique_ptr<GpuMemory, GiveBack>;

  explicit PinnedPool(std::uint64_t budget) : budget_(budget) {}

  Lease take(const Gpu& gpu);

 private:
  std::mutex mutex_;
  std::uint64_t budget_;
  std::vector<std::unique_ptr<GpuMemory>> large_;
  std::vector<std::unique_ptr<GpuMemory>> small_;
};

/// Buffers that one direction of a link has under way.
inline constexpr std::size_t staging_depth = 4;

struct Station {
  Station(const Gpu& device, PinnedPool& buffers);

  const Gpu& gpu;
  PinnedPool& pool;
  // One for each direction of the bus.
  Queue outgoing;
  Queue incoming;
};

class Stations {
 public:
  explicit Stations(std::uint64_t pinned_budget) : pool_(pinned_budget) {}

  /// The first call for a GPU may wait for that GPU's other work.
  Station& open(const Gpu& gpu);
  /// Null unless it is open.
  Station* find(int ordinal);

  /// A NIC can now write to this open GPU.
  void expect_nic_writes(const Gpu& gpu);
  /// Makes what has arrived visible to later kernels, or says why it could not.
  Outcome flush_nic_writes() {
    const std::uint64_t gpus = unordered_.load(std::memory_order_acquire);
    return gpus == 0 ? Outcome() : flush(gpus);
  }

 private:
  Outcome flush(std::uint64_t gpus);

  std::atomic<std::uint64_t> unordered_ = 0;  // A bit for each GPU that needs the flush.
  PinnedPool pool_;
  std::mutex opening_;
  std::mutex mutex_;
  std::map<int, std::unique_ptr<Station>> stations_;
};

}  // namespace kvferry::cuda
