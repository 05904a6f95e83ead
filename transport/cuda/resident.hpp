// The GPU memory of one region. Any thread.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/detail/grant.hpp"
#include "support/descriptor.hpp"
#include "transport/cuda/classify.hpp"
#include "transport/cuda/station.hpp"

namespace kvferry {
class Access;
}

namespace kvferry::cuda {

/// A peer that was offered the memory, and may have it open.
struct Importer {
  std::string peer;
  /// Hangs up once the peer has closed all that it had from the link, or has died.
  std::shared_ptr<const Descriptor> lifeline;
  std::atomic<bool> closed = false;
};

class Resident {
 public:
  Resident(MemoryFacts facts, Station& station) : facts_(std::move(facts)), station_(station) {}
  Resident(const Resident&) = delete;
  Resident& operator=(const Resident&) = delete;
  ~Resident() { stop_lending_locally(); }

  [[nodiscard]] const MemoryFacts& facts() const { return facts_; }
  [[nodiscard]] Station& station() const { return station_; }
  /// Whether one cuMemcpy may cover any part of it.
  [[nodiscard]] bool copyable() const { return facts_.vmm || facts_.blocks.size() == 1; }

  /// Those that the addresses touch.
  [[nodiscard]] std::span<const Block> blocks(std::uint64_t begin, std::uint64_t end) const;
  /// Throws Error if any of them was freed or remapped since it was registered.
  void check(std::span<const Block> blocks) const;

  void add_importer(std::shared_ptr<Importer> importer);
  /// The key under which borrow_locally() finds the region's `bytes`, until wait_for_importers().
  std::uint64_t lend_locally(std::span<std::byte> bytes);
  /// Until none has it open, however long that takes. Warns of those that are late.
  void wait_for_importers(Clock::time_point expected);

 private:
  /// The result expires once no borrower has the memory.
  std::weak_ptr<void> stop_lending_locally();

  const MemoryFacts facts_;
  Station& station_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<Importer>> importers_;
  std::uint64_t local_key_ = 0;
};

/// A process cannot open its own IPC handles, so its engines find each other's memory by key. Nothing if the
/// key is not one of this process. The region counts as imported while the result lives. Throws Error.
std::optional<GpuMemory> borrow_locally(std::uint64_t key, int gpu);

/// Resident::check() for all the GPU memory that an entered access reaches.
void check_mapped(const Access& access, std::span<const Extent> extents);

}  // namespace kvferry::cuda
