// What GPUDirect RDMA needs from the driver. Any thread. Throws Error.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "support/descriptor.hpp"
#include "transport/cuda/classify.hpp"

namespace kvferry::cuda {

/// When a kernel that is launched after a NIC's write has arrived sees it.
enum class NicWrites : std::uint8_t { ordered, after_flush, never_sure };

NicWrites nic_writes(const Gpu& gpu);
void flush_nic_writes(const Gpu& gpu);

struct DmaBuf {
  Descriptor file;
  std::uint64_t offset = 0;  ///< Of the range within it.
};

DmaBuf export_dma_buf(std::span<const std::byte> bytes, const MemoryFacts& facts);

/// Such as "0000:1b:00.0".
std::string pci_address(const Gpu& gpu);

}  // namespace kvferry::cuda
