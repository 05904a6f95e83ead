#include "engine/fanout/packing.hpp"

#include <fmt/core.h>

#include "control/fanout_plan.hpp"
#include "transport/copy.hpp"
#include "transport/cuda/classify.hpp"

namespace kvferry::fanout {
namespace {

constexpr std::size_t bounce_bytes = 4 << 20;
constexpr std::size_t bounce_count = 2;
constexpr std::size_t max_remembered_regions = 4096;

Pieces merged(Pieces pieces) {
  measure(pieces);  // Then no merged length wraps.
  merge_repeats(pieces);
  return pieces;
}

}  // namespace

Side::Side(Registry& registry, Pieces pieces)
    : pieces_(merged(std::move(pieces))), access_(registry, pieces_) {
  access_.pin();
}

Packer::Packer(const cuda::Stream& stream, std::uint64_t buffer_bytes)
    : buffer_(cuda::allocate_device(stream.gpu(), buffer_bytes)), mover_(stream) {}

Packer::Reach Packer::reach_of(const RegionRecord& region) {
  if (const auto known = reaches_.find(region.id); known != reaches_.end()) return known->second;
  const cuda::Gpu& gpu = mover_.stream().gpu();
  const cuda::MemoryFacts facts = cuda::classify(region.bytes);
  Reach reach;
  if (facts.kind == cuda::MemoryKind::pinned) reach = {cuda::mapped_address(gpu, region.bytes.data()), true};
  if (facts.kind == cuda::MemoryKind::device) {
    if (facts.gpu != &gpu) {
      throw Error(Status::invalid_argument, fmt::format("the memory is on GPU {}, and the group on GPU {}",
                                                        facts.gpu->ordinal, gpu.ordinal));
    }
    reach.address = cuda::address_of(region.bytes.data());
  }
  if (reaches_.size() == max_remembered_regions) reaches_.clear();
  return reaches_[region.id] = reach;
}

void Packer::prepare(Side& side) {
  if (side.bytes() == 0) return;
  const auto lock = side.access_.enter_or_throw();
  std::vector<std::uint64_t> bases;  // As the GPU sees them.
  bool pageable = false;
  bool on_gpu = false;
  for (std::size_t field = 0; field < side.pieces_.fields.size(); ++field) {
    const Reach reach = reach_of(side.access_.region(field));
    bases.push_back(reach.address);
    side.pinned_ |= reach.pinned;
    pageable |= reach.address == 0;
    on_gpu |= reach.address != 0 && !reach.pinned;
  }
  if (pageable && on_gpu) {
    throw Error(Status::invalid_argument,
                "with NCCL, one side of a fan-out cannot mix GPU memory with host memory that is not pinned");
  }
  if (pageable) {
    side.pageable_ = side.access_.cursor();
    const cuda::Gpu& gpu = mover_.stream().gpu();
    while (bounces_.size() < bounce_count)
      bounces_.push_back({cuda::allocate_pinned(gpu, bounce_bytes), cuda::Event(gpu)});
    return;
  }
  const Run first = Cursor(side.pieces_, bases).next(side.bytes());
  if (first.length == side.bytes() && !side.pinned_) {
    side.run_ = first.data();
  } else {
    side.uploaded_ = mover_.upload(side.pieces_, bases);
  }
}

Packer::Bounce& Packer::next_bounce(const Await& await) {
  Bounce& bounce = bounces_[turn_++ % bounces_.size()];
  await(bounce.copied);
  if (Side* const side = std::exchange(bounce.awaited_by, nullptr)) {
    const auto lock = side->access_.enter_or_throw();
    scatter(bounce.pinned.bytes().first(bounce.bytes), *side->pageable_, stores_for(side->bytes()));
  }
  return bounce;
}

void Packer::pack(Side& from, cuda::Range range, std::byte* to, const Await& await) {
  if (!from.pageable_) {
    const auto lock = from.access_.enter_or_throw();
    return mover_.gather(from.uploaded_, range, {cuda::address_of(to), from.pinned_});
  }
  for (std::uint64_t done = 0, total = range.end - range.begin; done < total; done += bounce_bytes) {
    const Bounce& bounce = next_bounce(await);
    const std::span<std::byte> part = bounce.pinned.bytes().first(std::min(bounce_bytes, total - done));
    const auto lock = from.access_.enter_or_throw();
    gather(*from.pageable_, part);
    mover_.stream().copy(to + done, part.data(), part.size());
    bounce.copied.record(mover_.stream());
  }
}

void Packer::unpack(const std::byte* from, Side& to, cuda::Range range, const Await& await) {
  if (!to.pageable_) {
    const auto lock = to.access_.enter_or_throw();
    return mover_.scatter({cuda::address_of(from), to.pinned_}, to.uploaded_, range);
  }
  for (std::uint64_t done = 0, total = range.end - range.begin; done < total; done += bounce_bytes) {
    Bounce& bounce = next_bounce(await);
    bounce.bytes = std::min(bounce_bytes, total - done);
    mover_.stream().copy(bounce.pinned.data(), from + done, bounce.bytes);
    bounce.copied.record(mover_.stream());
    bounce.awaited_by = &to;
  }
}

void Packer::flush(const Await& await) {
  while (std::ranges::any_of(bounces_, [](const Bounce& bounce) { return bounce.awaited_by != nullptr; }))
    next_bounce(await);
}

void Packer::discard() {
  for (Bounce& bounce : bounces_) bounce.awaited_by = nullptr;
}

}  // namespace kvferry::fanout
