// What can be learnt about CUDA without the toolkit, and without loading or initialising the driver.
#pragma once

#include <cstdint>

namespace kvferry::cuda {

inline constexpr const char* driver_library = "libcuda.so.1";

enum class MemoryKind : std::uint8_t { host, pinned, device };

/// `host` unless something in this process has initialised the driver, and it knows the address.
MemoryKind memory_kind_at(const void* pointer);

}  // namespace kvferry::cuda
