// GPU memory through a pipe: while the CPU moves one pinned buffer, the GPU fills or empties the others.
//
// Nothing here blocks but the destructors. Call them while the access is entered. Throws Error.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>

#include "transport/cuda/walk.hpp"

namespace kvferry::cuda {

struct StagingBuffer {
  StagingBuffer() = default;
  StagingBuffer(const StagingBuffer&) = delete;
  StagingBuffer& operator=(const StagingBuffer&) = delete;
  ~StagingBuffer() { pending.wait(); }

  /// Makes `bytes` the room for what the walk moves next.
  void fit(const Walk& walk);

  PinnedPool::Lease lease;
  std::span<std::byte> bytes;
  Pending pending;
};

/// Lets a pipe copy a pinned buffer with the code that it has for host memory.
class FlatCursor {
 public:
  Cursor& over(std::span<std::byte> bytes);

 private:
  Pieces flat_{.groups = {{.fields = 1, .spans = 1}}, .fields = {{}}, .spans = {{}}};
  std::uint64_t base_ = 0;
  Cursor cursor_;
};

class Gatherer {
 public:
  explicit Gatherer(Access& source) : walk_(source, Walk::Way::gather) {}

  /// How many of the next bytes have come from the GPU. cursor() then reads them.
  std::size_t ready();
  Cursor& cursor() { return flat_.over(oldest().bytes); }
  void consumed(std::size_t bytes);

 private:
  StagingBuffer& oldest() { return buffers_[emptied_ % buffers_.size()]; }

  Walk walk_;
  std::array<StagingBuffer, staging_depth> buffers_;
  std::size_t launched_ = 0;  // Buffers ever, like the next.
  std::size_t emptied_ = 0;
  FlatCursor flat_;
};

class Scatterer {
 public:
  /// Once every byte of the access before it has been given.
  void start(Access& destination) { walk_.emplace(destination, Walk::Way::scatter); }

  /// Where the next bytes go. Empty while the GPU has every buffer.
  std::span<std::byte> space();
  Cursor& cursor() { return flat_.over(space_); }
  void filled(std::size_t bytes);

 private:
  std::optional<Walk> walk_;
  std::array<StagingBuffer, staging_depth> buffers_;
  std::size_t launched_ = 0;
  std::span<std::byte> space_;
  FlatCursor flat_;
};

}  // namespace kvferry::cuda
