#include "transport/cuda/direct.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <array>

#include "kvferry/outcome.hpp"
#include "support/text.hpp"
#include "transport/cuda/driver.hpp"

namespace kvferry::cuda {
namespace {

CUdevice device_of(const Gpu& gpu) {
  CUdevice device = 0;
  check(driver().cuDeviceGet(&device, gpu.ordinal), "find the GPU");
  return device;
}

int attribute(const Gpu& gpu, CUdevice_attribute name) {
  int value = 0;
  check(driver().cuDeviceGetAttribute(&value, name, device_of(gpu)), "ask what the GPU supports");
  return value;
}

}  // namespace

NicWrites nic_writes(const Gpu& gpu) {
  if (attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >=
      CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER) {
    return NicWrites::ordered;
  }
  const int options = attribute(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS);
  return (options & CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST) != 0 ? NicWrites::after_flush
                                                                      : NicWrites::never_sure;
}

void flush_nic_writes(const Gpu& gpu) {
  const CurrentContext current(gpu);
  check(driver().cuFlushGPUDirectRDMAWrites(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
                                            CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER),
        "flush RDMA writes to the GPU");
}

// The driver exports whole host pages.
DmaBuf export_dma_buf(std::span<const std::byte> bytes, const MemoryFacts& facts) {
  if (attribute(*facts.gpu, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0) {
    throw Error(Status::unavailable, "the GPU's driver has no dma-buf, which needs its open kernel modules");
  }
  const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  const std::uint64_t offset = address_of(bytes.data()) % page;
  const std::uint64_t size = (offset + bytes.size() + page - 1) / page * page;
  const CurrentContext current(*facts.gpu);
  int number = -1;
  check(driver().cuMemGetHandleForAddressRange(&number, address_of(bytes.data()) - offset, size,
                                               CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0),
        "export GPU memory as a dma-buf");
  fcntl(number, F_SETFD, FD_CLOEXEC);
  return {{number, "export GPU memory as a dma-buf"}, offset};
}

std::string pci_address(const Gpu& gpu) {
  std::array<char, 32> text{};
  check(driver().cuDeviceGetPCIBusId(text.data(), text.size() - 1, device_of(gpu)),
        "read the GPU's PCI address");
  return folded(text.data());
}

}  // namespace kvferry::cuda
