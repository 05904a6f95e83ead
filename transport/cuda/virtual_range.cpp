#include "transport/cuda/virtual_range.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "kvferry/outcome.hpp"
#include "transport/cuda/sharing.hpp"

namespace kvferry::cuda {
namespace {

CUmemLocation location_of(const Gpu& gpu) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = gpu.ordinal;
  return location;
}

// False also if the driver is too old to know the attribute.
bool supports(const Gpu& gpu, CUdevice_attribute attribute) {
  CUdevice device = 0;
  int value = 0;
  check(driver().cuDeviceGet(&device, gpu.ordinal), "find the GPU");
  return driver().cuDeviceGetAttribute(&value, attribute, device) == CUDA_SUCCESS && value != 0;
}

std::uint64_t granularity_of(const CUmemAllocationProp& properties) {
  std::size_t granularity = 0;
  check(
      driver().cuMemGetAllocationGranularity(&granularity, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
      "read the GPU's allocation granularity");
  return granularity;
}

CUmemAllocationProp shareable_properties(const Gpu& gpu) {
  CUmemAllocationProp plain{};
  plain.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  plain.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  plain.location = location_of(gpu);
  plain.allocFlags.gpuDirectRDMACapable =
      supports(gpu, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) ? 1 : 0;
  if (!supports(gpu, CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)) return plain;

  // Only trying shows whether an IMEX channel is open to us.
  CUmemAllocationProp fabric = plain;
  fabric.requestedHandleTypes =
      static_cast<CUmemAllocationHandleType>(plain.requestedHandleTypes | CU_MEM_HANDLE_TYPE_FABRIC);
  CUmemGenericAllocationHandle handle = 0;
  if (driver().cuMemCreate(&handle, granularity_of(plain), &fabric, 0) != CUDA_SUCCESS) return plain;
  driver().cuMemRelease(handle);
  return fabric;
}

}  // namespace

VirtualRange::VirtualRange(const Gpu& gpu, std::uint64_t size) : gpu_(gpu), size_(size) {
  check(driver().cuMemAddressReserve(&address_, size, 0, 0, 0),
        fmt::format("reserve {} bytes of GPU addresses", size));
}

VirtualRange::~VirtualRange() {
  release_on(gpu_, [this] {
    for (const Chunk& chunk : chunks_) {
      driver().cuMemUnmap(address_ + chunk.offset, chunk.size);
      driver().cuMemRelease(chunk.handle);
    }
    driver().cuMemAddressFree(address_, size_);
  });
}

void VirtualRange::append(CUmemGenericAllocationHandle handle, std::uint64_t size) {
  const std::uint64_t offset = chunks_.empty() ? 0 : chunks_.back().offset + chunks_.back().size;
  const CUresult result = driver().cuMemMap(address_ + offset, size, 0, handle, 0);
  if (result != CUDA_SUCCESS) driver().cuMemRelease(handle);
  check(result, "map a VMM chunk");
  chunks_.push_back({handle, offset, size});
}

void VirtualRange::grant_access() const {
  const CUmemAccessDesc access{location_of(gpu_), CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  check(driver().cuMemSetAccess(address_, size_, &access, 1),
        fmt::format("give GPU {} access to VMM memory", gpu_.ordinal));
}

GpuMemory allocate_shareable(const Gpu& gpu, std::size_t bytes, std::size_t chunk_bytes) {
  if (bytes == 0 || bytes > Description::max_bytes) {
    throw Error(Status::invalid_argument, fmt::format("cannot allocate {} bytes of GPU memory", bytes));
  }
  const CurrentContext current(gpu);
  const CUmemAllocationProp properties = shareable_properties(gpu);
  const std::uint64_t granularity = granularity_of(properties);
  const auto rounded = [&](std::uint64_t size) {
    return (size + granularity - 1) / granularity * granularity;
  };
  const std::uint64_t total = rounded(bytes);
  const std::uint64_t chunk = chunk_bytes == 0 ? total : rounded(std::min(chunk_bytes, bytes));

  const auto range = std::make_shared<VirtualRange>(gpu, total);
  for (std::uint64_t offset = 0; offset < total; offset += chunk) {
    const std::uint64_t size = std::min(chunk, total - offset);
    CUmemGenericAllocationHandle handle = 0;
    check(driver().cuMemCreate(&handle, size, &properties, 0),
          fmt::format("allocate {} bytes of GPU memory", bytes));
    range->append(handle, size);
  }
  range->grant_access();
  return {{range->data(), bytes}, range};
}

}  // namespace kvferry::cuda
