// Reserved GPU addresses, which VMM chunks fill from the start. Needs the toolkit, and a current context.
#pragma once

#include <cstdint>
#include <vector>

#include "transport/cuda/driver.hpp"

namespace kvferry::cuda {

class VirtualRange {
 public:
  VirtualRange(const Gpu& gpu, std::uint64_t size);
  VirtualRange(const VirtualRange&) = delete;
  VirtualRange& operator=(const VirtualRange&) = delete;
  ~VirtualRange();

  /// Takes the handle over, also if it throws.
  void append(CUmemGenericAllocationHandle handle, std::uint64_t size);
  /// Lets the GPU read and write all of it, once it is full.
  void grant_access() const;

  [[nodiscard]] std::byte* data() const { return pointer_to(address_); }

 private:
  struct Chunk {
    CUmemGenericAllocationHandle handle;
    std::uint64_t offset;
    std::uint64_t size;
  };

  const Gpu& gpu_;
  std::uint64_t size_;
  CUdeviceptr address_ = 0;
  std::vector<Chunk> chunks_;
};

}  // namespace kvferry::cuda
