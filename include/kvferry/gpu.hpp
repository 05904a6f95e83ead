// Filling and checking GPU memory without CUDA's headers. Threads: any thread, with or without a CUDA
// context.
//
// Devices are CUDA ordinals. These calls throw Error, with `unavailable` if the driver or the GPU is missing.
#pragma once

#include <cstddef>
#include <span>

#include "kvferry/export.hpp"
#include "kvferry/vmm.hpp"

namespace kvferry {

/// Copies between any two of host and GPU memory, of equal size, and returns once the bytes are in place. It
/// has a stream of its own, so the caller's GPU work on either range must have ended. Two host ranges need
/// no driver.
KVFERRY_API void copy_memory(std::span<std::byte> to, std::span<const std::byte> from);

/// Host memory that GPUs copy to and from at the full speed of the bus.
KVFERRY_API GpuMemory allocate_pinned_memory(int device, std::size_t bytes);

}  // namespace kvferry
