#include "transport/cuda/resident.hpp"

#include <poll.h>

#include <algorithm>
#include <map>

#include "support/log.hpp"
#include "transport/registry.hpp"

namespace kvferry::cuda {
namespace {

bool has_let_go(const Importer& importer, int patience_ms) {
  pollfd lifeline{importer.lifeline->get(), POLLRDHUP, 0};
  return importer.closed || poll(&lifeline, 1, patience_ms) > 0;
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
  std::erase_if(importers_, [](const auto& earlier) { return has_let_go(*earlier, 0); });
  importers_.push_back(std::move(importer));
}

void Resident::wait_for_importers(Clock::time_point deadline) {
  std::unique_lock lock(mutex_);
  const auto importers = std::exchange(importers_, {});
  lock.unlock();
  for (const auto& importer : importers) {
    while (!has_let_go(*importer, 1)) {
      if (Clock::now() < deadline) continue;
      log::warning(
          "{} has not closed GPU memory that is now unregistered; freeing it before then is undefined",
          importer->peer);
      break;
    }
  }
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
