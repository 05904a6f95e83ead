// Exports a range of device memory, and imports it in another process. Any thread. Throws Error.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <tuple>
#include <vector>

#include "kvferry/vmm.hpp"
#include "support/descriptor.hpp"
#include "transport/cuda/classify.hpp"
#include "transport/cuda/gpu.hpp"

namespace kvferry::cuda {

/// As allocate_gpu_memory().
GpuMemory allocate_shareable(const Gpu& gpu, std::size_t bytes, std::size_t chunk_bytes = 0);

/// All that an importer needs but descriptors. The range lies at `offset` within the blocks, laid end to end.
struct Description {
  using Handle = std::array<std::uint8_t, 64>;
  static constexpr std::uint64_t max_bytes = std::uint64_t{1} << 44U;

  HandleKind kind = HandleKind::posix_descriptor;
  Uuid gpu{};
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  std::vector<std::uint64_t> block_sizes{};
  std::vector<Handle> handles{};  ///< One for each block, unless descriptors take their place.

  [[nodiscard]] std::size_t descriptor_count() const {
    return kind == HandleKind::posix_descriptor ? block_sizes.size() : 0;
  }
  static auto members(auto& self) {
    return std::tie(self.kind, self.gpu, self.offset, self.size, self.block_sizes, self.handles);
  }
};

/// Holds no handle and no descriptor, so it does not keep the memory alive.
class Export {
 public:
  /// `unavailable`, with the cause, if the memory cannot be exported in this way.
  Export(std::span<const std::byte> bytes, HandleKind kind);

  [[nodiscard]] const Description& description() const { return description_; }
  /// A new descriptor for one block. They are made singly because a pool can have more blocks than a process
  /// may have open files. Throws if the block is no longer the one that was exported.
  [[nodiscard]] Descriptor descriptor(std::size_t block) const;
  [[nodiscard]] bool stale() const { return !unchanged(*facts_.gpu, facts_.blocks); }

 private:
  MemoryFacts facts_;
  Description description_;
};

class VirtualRange;

/// An import under way. Dropping it at any point releases what it has mapped.
class Import {
 public:
  /// Trusts nothing in `description`. The driver cannot import `legacy_ipc` into the process that exported
  /// it.
  Import(const Gpu& gpu, Description description);

  [[nodiscard]] const Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] std::size_t missing_descriptors() const { return description_.descriptor_count() - added_; }
  /// The next block's. The caller may close it at once.
  void add(int descriptor);
  /// Once none is missing: exactly the exported range, which `gpu` may read and write.
  [[nodiscard]] GpuMemory finish() const;

 private:
  const Gpu* gpu_;
  Description description_;
  std::shared_ptr<VirtualRange> range_;  // Null for legacy IPC.
  std::size_t added_ = 0;
};

}  // namespace kvferry::cuda
