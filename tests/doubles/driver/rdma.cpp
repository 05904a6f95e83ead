// GPUDirect RDMA, as far as a fake NIC in the same process needs it.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "memory.hpp"

using namespace kvferry::doubles;

namespace {
std::atomic<long> flushes = 0;
std::atomic<bool> flushes_fail = false;
}  // namespace

extern "C" [[gnu::visibility("default")]] long kvferry_double_flushes() { return flushes; }
extern "C" [[gnu::visibility("default")]] void kvferry_double_fail_flushes(bool fail) { flushes_fail = fail; }

CUresult cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget /*target*/,
                                    CUflushGPUDirectRDMAWritesScope /*scope*/) {
  RETURN_IF_FAILED(in_context());
  ++flushes;
  return flushes_fail ? CUDA_ERROR_NOT_SUPPORTED : CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  std::snprintf(text, length, "0000:%XA:00.0", device + 1);
  return initialised();
}

// The file holds an address at which the CPU reaches the range's present pages, for good.
CUresult cuMemGetHandleForAddressRange(void* handle, CUdeviceptr address, std::size_t size,
                                       CUmemRangeHandleType /*type*/, unsigned long long flags) {
  RETURN_IF_FAILED(in_context());
  const auto page = static_cast<std::uint64_t>(sysconf(_SC_PAGESIZE));
  if (flags != 0 || size == 0 || address % page != 0 || size % page != 0) return CUDA_ERROR_INVALID_VALUE;
  const std::lock_guard lock(space.mutex);
  const std::uint64_t alias = reserve_addresses(size);
  for (std::size_t done = 0, part = 0; done < size; done += part) {
    const Mapping* const mapping = space.find(address + done);
    if (mapping == nullptr) return CUDA_ERROR_INVALID_VALUE;
    const std::uint64_t within = address + done - mapping->address;
    part = std::min(size - done, (mapping->size() - within + page - 1) / page * page);
    const Ticket& ticket = mapping->allocation->share();
    if (mmap(as_pointer(alias + done), part, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, ticket.file,
             static_cast<off_t>(ticket.offset + within)) == MAP_FAILED) {
      return CUDA_ERROR_OUT_OF_MEMORY;
    }
  }
  const int file = memfd_create("cuda-double-dma-buf", 0);
  if (file < 0 || write(file, &alias, sizeof alias) != sizeof alias) return CUDA_ERROR_OPERATING_SYSTEM;
  *static_cast<int*>(handle) = file;
  return CUDA_SUCCESS;
}
