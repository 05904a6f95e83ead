// What the GPU tests and their peer process share. Nothing here knows whether the driver is the double.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <iterator>
#include <span>
#include <vector>

#include "transport/cuda/driver.hpp"

/// A driver function that the product does not call.
#define DRIVER_FUNCTION(name, version) \
  reinterpret_cast<PFN_##name##_v##version>(::kvferry::cuda::find_driver_function(#name, version))

namespace kvferry::test {

using Bytes = std::vector<std::uint8_t>;

inline constexpr std::size_t chunk_bytes = 2 << 20;

inline const cuda::Gpu& gpu() { return cuda::open_gpu(0); }

inline void drain(const cuda::Stream& stream) {
  const cuda::Event event(stream.gpu());
  event.record(stream);
  event.wait();
}

inline void copy_now(void* to, const void* from, std::size_t size) {
  const cuda::Stream stream(gpu());
  stream.copy(to, from, size);
  drain(stream);
}

inline void put(std::byte* device, const Bytes& bytes) {
  const GpuMemory pinned = cuda::allocate_pinned(gpu(), bytes.size());
  std::memcpy(pinned.data(), bytes.data(), bytes.size());
  copy_now(device, pinned.data(), bytes.size());
}

inline Bytes fetch(std::span<const std::byte> device) {
  const GpuMemory pinned = cuda::allocate_pinned(gpu(), device.size());
  copy_now(pinned.data(), device.data(), device.size());
  Bytes bytes(device.size());
  std::memcpy(bytes.data(), pinned.data(), bytes.size());
  return bytes;
}

inline std::uint64_t open_files() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

}  // namespace kvferry::test
