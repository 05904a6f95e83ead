#include "transport/cuda/walk.hpp"

#include <algorithm>

#include "transport/copy.hpp"
#include "transport/cuda/resident.hpp"

namespace kvferry::cuda {
namespace {

// So few, or so large, that the copy engines take them: that needs no table, and leaves the cores to others.
constexpr std::uint64_t few_pieces = 2;
constexpr std::uint64_t large_piece_bytes = PinnedPool::large_bytes / 2;

}  // namespace

Walk::Walk(Access& access, Way way)
    : access_(access), way_(way), left_(access.bytes()), parts_(access.pieces()) {
  for (std::size_t field = 0; any_station_ == nullptr; ++field) {
    if (const auto& resident = access.region(field).device) any_station_ = &resident->station();
  }
}

void Walk::next_part() {
  const std::size_t first_field = parts_.next_field();
  part_ = &parts_.next();
  bases_ = access_.bases().subspan(first_field, part_->fields.size());
  cursor_ = Cursor(*part_, bases_);
  stretches_.clear();
  tables_.clear();
  stretch_ = position_ = cursor_position_ = 0;

  std::uint64_t bytes = 0;
  std::uint64_t pieces = 0;
  bool copyable = true;
  std::size_t field = 0;
  std::span<const Pieces::Span> spans = part_->spans;
  for (const Pieces::Group& group : part_->groups) {
    for (const Pieces::Span& span : spans.first(group.spans)) bytes += span.length;
    spans = spans.subspan(group.spans);
    pieces += group.spans;
    for (const std::size_t end = field + group.fields; field < end; ++field) {
      const Pieces::Field& shape = part_->fields[field];
      const std::uint64_t paged = std::uint64_t{group.pages} * shape.outer_count * shape.inner_count;
      pieces += paged;
      bytes += paged * shape.length;
      const Resident* const resident = access_.region(first_field + field).device.get();
      Station* const station = resident != nullptr ? &resident->station() : nullptr;
      copyable = copyable && (resident == nullptr || resident->copyable());
      if (stretches_.empty() || stretches_.back().station != station) stretches_.push_back({station, 0});
      stretches_.back().end = bytes;
    }
  }
  by_copies_ = copyable && (pieces <= few_pieces || bytes >= pieces * large_piece_bytes);
}

void Walk::move(std::span<std::byte> flat, Pending& pending) {
  left_ -= flat.size();
  while (!flat.empty()) {
    if (stretch_ == stretches_.size()) next_part();
    const Stretch& stretch = stretches_[stretch_];
    const std::span<std::byte> here = flat.first(std::min(flat.size(), stretch.end - position_));
    if (stretch.station == nullptr) {
      move_on_host(here);
    } else {
      Queue& queue = way_ == Way::gather ? stretch.station->outgoing : stretch.station->incoming;
      access_.launch(pending, queue, [&](Mover& mover) {
        by_copies_ ? start_copies(mover.stream(), here) : start_kernel(mover, here);
      });
    }
    flat = flat.subspan(here.size());
    position_ += here.size();
    if (position_ == stretch.end) ++stretch_;
  }
}

Cursor& Walk::cursor_for(std::size_t bytes) {
  cursor_.skip(position_ - cursor_position_);
  cursor_position_ = position_ + bytes;
  return cursor_;
}

void Walk::move_on_host(std::span<std::byte> flat) {
  Cursor& cursor = cursor_for(flat.size());
  way_ == Way::gather ? gather(cursor, flat) : scatter(flat, cursor, Stores::cached);
}

void Walk::start_copies(const Stream& stream, std::span<std::byte> flat) {
  Cursor& cursor = cursor_for(flat.size());
  while (!flat.empty()) {
    const Run run = cursor.next(flat.size());
    way_ == Way::gather ? stream.copy(flat.data(), run.data(), run.length)
                        : stream.copy(run.data(), flat.data(), run.length);
    flat = flat.subspan(run.length);
  }
}

void Walk::start_kernel(Mover& mover, std::span<std::byte> flat) {
  auto table = std::ranges::find(tables_, &mover, [](const auto& entry) { return entry.first; });
  if (table == tables_.end()) table = tables_.emplace(table, &mover, mover.upload(*part_, bases_));
  const Range range{position_, position_ + flat.size()};
  const Flat buffer{address_of(flat.data()), true};
  way_ == Way::gather ? mover.gather(table->second, range, buffer)
                      : mover.scatter(buffer, table->second, range);
}

}  // namespace kvferry::cuda
