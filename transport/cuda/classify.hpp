// What kind of memory a range is, and whether it is still the same memory. Any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "transport/cuda/gpu.hpp"
#include "transport/cuda/presence.hpp"

namespace kvferry::cuda {

/// A cudaMalloc block or a VMM chunk.
struct Block {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::uint64_t buffer_id = 0;  ///< Never reused within a process, even if the address is.
};

struct MemoryFacts {
  MemoryKind kind = MemoryKind::host;
  // The rest is for device memory.
  const Gpu* gpu = nullptr;
  std::vector<Block> blocks{};  ///< Those that the range touches, in order and without gaps.
  bool vmm = false;
  /// What all the blocks were made to allow, the furthest-reaching first. None for pools and imports.
  std::vector<HandleKind> handle_kinds{};
};

/// Never loads or initialises the driver, and opens a GPU only for that GPU's memory. A range that is only
/// partly pinned is `host`. Throws Error for managed memory, and for device memory with a gap or on two GPUs.
MemoryFacts classify(std::span<const std::byte> bytes);

/// Whether each block is still mapped as it was. Asks the driver once for each.
bool unchanged(const Gpu& gpu, std::span<const Block> blocks);

}  // namespace kvferry::cuda
