#include "transport/cuda/mover.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "kvferry/outcome.hpp"
#include "support/log.hpp"

namespace kvferry::cuda {
namespace {

constexpr std::size_t least_slot_bytes = 64 << 10;
constexpr std::uint64_t block_bytes = kernel::block_threads * kernel::thread_bytes;
constexpr std::uint64_t most_blocks = 1 << 30;
constexpr std::uint64_t most_blocks_to_host = 32;  // Enough to fill PCIe 5 x16: see docs/gpu.md.

kernel::Side side_of(Flat flat, Range range) { return {.origin = flat.address - range.begin}; }

}  // namespace

Mover::Mover(Stream stream)
    : stream_(std::move(stream)), function_(load_kernel(stream_.gpu())), drained_(stream_.gpu()) {}

Mover::~Mover() {
  try {
    drained_.record(stream_);
    drained_.wait();
  } catch (const Error& error) {
    log::write(log::Level::debug, error.what());  // A GPU that has faulted runs nothing more.
  }
}

void Mover::reserve(std::size_t count, std::size_t bytes) {
  const Gpu& gpu = stream_.gpu();
  for (; count > 0; --count) {
    slots_.push_back(
        std::make_shared<Slot>(Slot{allocate_pinned(gpu, bytes), allocate_device(gpu, bytes), Event(gpu)}));
  }
}

// The stream orders a new table after the kernels that read the old one, so only the pinned half can be busy.
std::shared_ptr<Mover::Slot> Mover::idle_slot(std::size_t bytes) {
  const auto found = std::ranges::find_if(slots_, [&](const std::shared_ptr<Slot>& slot) {
    return slot.use_count() == 1 && slot->device.size() >= bytes && slot->uploaded.done();
  });
  if (found != slots_.end()) return *found;
  reserve(1, std::bit_ceil(std::max(bytes, least_slot_bytes)));
  return slots_.back();
}

DeviceSide Mover::upload(const Pieces& pieces, std::span<const std::uint64_t> bases) {
  const std::shared_ptr<Slot> slot = idle_slot(table_capacity(pieces));
  DeviceSide side;
  side.table_ = write_table(pieces, bases, slot->pinned.data(), address_of(slot->device.data()));
  side.slot_ = slot;
  side.mover_ = this;
  stream_.copy(slot->device.data(), slot->pinned.data(), side.table_.size);
  slot->uploaded.record(stream_);
  return side;
}

void Mover::gather(const DeviceSide& from, Range range, Flat to) {
  start({checked(from, range), side_of(to, range), range.begin, range.end}, to.on_host);
}

void Mover::scatter(Flat from, const DeviceSide& to, Range range) {
  start({side_of(from, range), checked(to, range), range.begin, range.end}, from.on_host);
}

void Mover::copy(const DeviceSide& from, const DeviceSide& to, Range range) {
  start({checked(from, range), checked(to, range), range.begin, range.end}, false);
}

const kernel::Side& Mover::checked(const DeviceSide& side, Range range) const {
  if (side.mover_ != this || !side.slot_) {
    throw Error(Status::invalid_argument, "the batch was not uploaded on this stream");
  }
  if (range.begin > range.end || range.end > side.bytes()) {
    throw Error(Status::out_of_bounds, fmt::format("bytes {} to {} are not within a batch of {} bytes",
                                                   range.begin, range.end, side.bytes()));
  }
  return side.table_.side;
}

void Mover::start(const kernel::Move& move, bool on_host) {
  if (move.begin == move.end) return;
  const std::uint64_t blocks = (move.end - move.begin - 1) / block_bytes + 1;
  launch(function_, stream_, move,
         static_cast<unsigned>(std::min(blocks, on_host ? most_blocks_to_host : most_blocks)));
}

}  // namespace kvferry::cuda
