#include "transport/cuda/resident.hpp"

#include <poll.h>

#include <algorithm>
#include <map>
#include <thread>

#include "support/log.hpp"
#include "support/secret.hpp"
#include "transport/registry.hpp"

namespace kvferry::cuda {
namespace {

struct LocalLoan {
  std::span<std::byte> bytes;
  int gpu = 0;
};

struct LocalLoans {
  std::mutex mutex;
  std::map<std::uint64_t, std::shared_ptr<LocalLoan>> by_key;
};

LocalLoans& local_loans() {
  static auto& loans = *new LocalLoans;  // Static objects may hold regions.
  return loans;
}

bool has_let_go(const Importer& importer) {
  pollfd lifeline{importer.lifeline->get(), POLLRDHUP, 0};
  return importer.closed || poll(&lifeline, 1, 0) > 0;
}

void wait_for_importer(std::string_view name, Clock::time_point expected, auto gone) {
  for (bool warned = false; !gone(); std::this_thread::sleep_for(std::chrono::microseconds(200))) {
    if (Clock::now() < expected || std::exchange(warned, true)) continue;
    log::warning("unregistering GPU memory is still waiting for {} to close it, or to exit", name);
  }
}

}  // namespace

std::span<const Block> Resident::blocks(std::uint64_t begin, std::uint64_t end) const {
  const auto first = std::ranges::upper_bound(facts_.blocks, begin, {}, &Block::address) - 1;
  return {first, std::ranges::lower_bound(first, facts_.blocks.end(), end, {}, &Block::address)};
}

void Resident::check(std::span<const Block> blocks) const {
  if (unchanged(*facts_.gpu, blocks)) return;
  throw Error(Status::failed,
              "GPU memory was freed or remapped after it was registered, as PyTorch does when it empties its "
              "cache: register it again");
}

void Resident::add_importer(std::shared_ptr<Importer> importer) {
  const std::lock_guard lock(mutex_);
  std::erase_if(importers_, [](const auto& earlier) { return has_let_go(*earlier); });
  importers_.push_back(std::move(importer));
}

std::uint64_t Resident::lend_locally(std::span<std::byte> bytes) {
  const std::scoped_lock lock(mutex_, local_loans().mutex);
  if (local_key_ == 0) {
    local_key_ = random_number() | 1U;
    local_loans().by_key.emplace(local_key_,
                                 std::make_shared<LocalLoan>(LocalLoan{bytes, facts_.gpu->ordinal}));
  }
  return local_key_;
}

std::weak_ptr<void> Resident::stop_lending_locally() {
  const std::scoped_lock lock(mutex_, local_loans().mutex);
  const auto loan = local_loans().by_key.extract(local_key_);
  return loan ? loan.mapped() : nullptr;
}

std::optional<GpuMemory> borrow_locally(std::uint64_t key, int gpu) {
  const std::lock_guard lock(local_loans().mutex);
  const auto found = local_loans().by_key.find(key);
  if (found == local_loans().by_key.end()) return std::nullopt;
  if (found->second->gpu != gpu) {
    throw Error(Status::unavailable, "within one process, only VMM memory can be read from another GPU");
  }
  return GpuMemory(found->second->bytes, found->second);
}

void Resident::wait_for_importers(Clock::time_point expected) {
  const std::weak_ptr<void> local = stop_lending_locally();
  std::unique_lock lock(mutex_);
  const auto importers = std::exchange(importers_, {});
  lock.unlock();
  for (const auto& importer : importers) {
    wait_for_importer(importer->peer, expected, [&] { return has_let_go(*importer); });
  }
  wait_for_importer("an engine of this process", expected, [&] { return local.expired(); });
}

// The driver is asked about each block, so this goes by the runs where those are fewer than the blocks
// between them.
void check_mapped(const Access& access, std::span<const Extent> extents) {
  std::map<const Resident*, std::span<const Block>> reached;
  for (std::size_t field = 0; field < extents.size(); ++field) {
    const Resident* const resident = access.region(field).device.get();
    if (resident == nullptr) continue;
    const std::uint64_t base = access.bases()[field];
    const auto blocks = resident->blocks(base + extents[field].begin, base + extents[field].end);
    auto& all = reached.try_emplace(resident, blocks).first->second;
    all = {std::min(all.data(), blocks.data()),
           std::max(all.data() + all.size(), blocks.data() + blocks.size())};
  }
  std::uint64_t block_count = 0;
  for (const auto& [resident, blocks] : reached) block_count += blocks.size();
  if (block_count <= access.piece_count()) {
    for (const auto& [resident, blocks] : reached) resident->check(blocks);
    return;
  }
  for (Cursor cursor = access.cursor(); !cursor.done();) {
    const Run run = cursor.next(access.bytes());
    if (const auto& resident = access.region(run.field).device) {
      resident->check(resident->blocks(run.address, run.address + run.length));
    }
  }
}

}  // namespace kvferry::cuda
