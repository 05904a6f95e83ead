// Moves one side of a fan-out to or from the GPU buffer that NCCL works on. One thread at a time.
#pragma once

#include <functional>
#include <optional>
#include <unordered_map>

#include "transport/cuda/mover.hpp"
#include "transport/registry.hpp"

namespace kvferry::fanout {

/// Keeps its regions in use for as long as it lives.
class Side {
 public:
  /// Throws Error.
  Side(Registry& registry, Pieces pieces);

  [[nodiscard]] std::uint64_t bytes() const { return access_.bytes(); }
  [[nodiscard]] bool revoked() const { return access_.revoked(); }
  /// Where that position lies, if the side is one run of GPU memory and so needs no packing. Otherwise null.
  [[nodiscard]] std::byte* in_place(std::uint64_t position) const { return run_ ? run_ + position : nullptr; }

 private:
  friend class Packer;

  const Pieces pieces_;
  Access access_;
  std::byte* run_ = nullptr;
  bool pinned_ = false;
  std::optional<Cursor> pageable_;
  cuda::DeviceSide uploaded_;
};

/// Everything throws Error. A side's ranges are taken in order.
class Packer {
 public:
  /// Returns once the event is done, or throws.
  using Await = std::function<void(const cuda::Event&)>;

  Packer(const cuda::Stream& stream, std::uint64_t buffer_bytes);

  /// Finds out how the GPU reaches the side. Only this allocates, which can wait for the GPU, so call it
  /// before any rank can have launched a collective that waits for ours.
  void prepare(Side& side);
  void pack(Side& from, cuda::Range range, std::byte* to, const Await& await);
  void unpack(const std::byte* from, Side& to, cuda::Range range, const Await& await);
  /// Until this has returned, some bytes for pageable memory may be missing.
  void flush(const Await& await);
  /// After a failure, instead.
  void discard();

  [[nodiscard]] std::span<std::byte> buffer() const { return buffer_.bytes(); }

 private:
  // Pageable memory goes through these in turn, so the CPU copies one while the GPU copies the other.
  struct Bounce {
    GpuMemory pinned;
    cuda::Event copied;
    Side* awaited_by = nullptr;
    std::size_t bytes = 0;
  };

  struct Reach {
    std::uint64_t address = 0;  ///< 0 for pageable memory.
    bool pinned = false;
  };

  Reach reach_of(const RegionRecord& region);
  Bounce& next_bounce(const Await& await);

  GpuMemory buffer_;
  std::vector<Bounce> bounces_;
  std::size_t turn_ = 0;
  std::unordered_map<RegionId, Reach> reaches_;
  cuda::Mover mover_;  // Released first: it waits for the stream.
};

}  // namespace kvferry::fanout
