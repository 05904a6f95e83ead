#include "transport/cuda/staged.hpp"

#include <algorithm>

namespace kvferry::cuda {

void StagingBuffer::fit(const Walk& walk) {
  if (!lease) lease = walk.take_buffer();
  bytes = lease->bytes().first(std::min<std::uint64_t>(lease->size(), walk.left()));
}

Cursor& FlatCursor::over(std::span<std::byte> bytes) {
  flat_.spans.front().length = bytes.size();
  base_ = address_of(bytes.data());
  return cursor_ = Cursor(flat_, {&base_, 1});
}

std::size_t Gatherer::ready() {
  for (; launched_ - emptied_ < buffers_.size() && walk_.left() > 0; ++launched_) {
    StagingBuffer& buffer = buffers_[launched_ % buffers_.size()];
    buffer.fit(walk_);
    walk_.move(buffer.bytes, buffer.pending);
  }
  return oldest().pending.done() ? oldest().bytes.size() : 0;
}

void Gatherer::consumed(std::size_t bytes) {
  if (bytes == 0) return;
  std::span<std::byte>& unsent = oldest().bytes;
  unsent = unsent.subspan(bytes);
  if (unsent.empty()) ++emptied_;
}

std::span<std::byte> Scatterer::space() {
  StagingBuffer& buffer = buffers_[launched_ % buffers_.size()];
  if (space_.empty() && buffer.pending.done()) {
    buffer.fit(walk_.value());
    space_ = buffer.bytes;
  }
  return space_;
}

void Scatterer::filled(std::size_t bytes) {
  space_ = space_.subspan(bytes);
  if (!space_.empty()) return;
  StagingBuffer& buffer = buffers_[launched_++ % buffers_.size()];
  walk_.value().move(buffer.bytes, buffer.pending);
}

}  // namespace kvferry::cuda
