// Waiting for, filling and checking GPU memory without CUDA's headers. Threads: any thread, with or without a
// CUDA context.
//
// Devices are CUDA ordinals. These calls throw Error, with `unavailable` if the driver or the GPU is missing.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "kvferry/export.hpp"
#include "kvferry/ready.hpp"
#include "kvferry/vmm.hpp"

// What cudaEvent_t and cudaStream_t point to.
struct CUevent_st;
struct CUstream_st;

namespace kvferry {

class Engine;

/// How many GPUs this process sees: at least one.
KVFERRY_API int gpu_count();

/// Set once the work that is in `stream` now has ended. It records one event there, and waits for nothing.
KVFERRY_API Ready ready_after_stream(Engine& engine, int device, CUstream_st* stream);
/// Set once `event` has completed. Until then it must not be recorded again or destroyed, even if the room
/// has ended. The engine lets go of `owner` when it has last looked at the event.
KVFERRY_API Ready ready_after_event(Engine& engine, int device, CUevent_st* event,
                                    std::shared_ptr<void> owner = {});

/// Copies between any two of host and GPU memory, of equal size, and returns once the bytes are in place. It
/// has a stream of its own, so the caller's GPU work on either range must have ended. Two host ranges need
/// no driver.
KVFERRY_API void copy_memory(std::span<std::byte> to, std::span<const std::byte> from);

/// Host memory that GPUs copy to and from at the full speed of the bus.
KVFERRY_API GpuMemory allocate_pinned_memory(int device, std::size_t bytes);

}  // namespace kvferry
