// Legacy IPC, and virtual memory management.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <span>
#include <vector>

#include "memory.hpp"

using namespace kvferry::doubles;

namespace {

using Kind = Mapping::Kind;

static_assert(sizeof(Ticket) <= sizeof(CUipcMemHandle) && sizeof(Ticket) <= sizeof(CUmemFabricHandle));

struct Reference : Counted {
  std::shared_ptr<Allocation> allocation;
};

// Both under the address space's mutex. A handle is its allocation's address, once for each reference.
auto& references = *new std::multimap<CUmemGenericAllocationHandle, Reference>;
auto& reservation_counts = *new std::vector<Counted>;

CUmemGenericAllocationHandle add_reference(std::shared_ptr<Allocation> allocation) {
  const auto handle = reinterpret_cast<CUmemGenericAllocationHandle>(allocation.get());
  references.emplace(handle, Reference{{}, std::move(allocation)});
  return handle;
}

auto reference_of(CUmemGenericAllocationHandle handle) {
  const auto found = references.find(handle);
  if (found == references.end()) misuse("a VMM handle that was released, or never made");
  return found;
}

CUresult permitted(unsigned handle_types) {
  const bool refused =
      (handle_types & CU_MEM_HANDLE_TYPE_FABRIC) != 0 && std::getenv("KVFERRY_DOUBLE_NO_IMEX") != nullptr;
  return refused ? CUDA_ERROR_NOT_PERMITTED : CUDA_SUCCESS;
}

bool is_gpu(const CUmemLocation& location) {
  return location.type == CU_MEM_LOCATION_TYPE_DEVICE && location.id >= 0 && location.id < gpu_count;
}

bool any_mapped(std::uint64_t address, std::size_t size) {
  const auto next = space.mappings.lower_bound(address);
  return space.find(address) != nullptr || (next != space.mappings.end() && next->first - address < size);
}

// None unless whole chunks fill the range exactly.
std::vector<Mapping*> chunks_of(std::uint64_t address, std::size_t size) {
  std::vector<Mapping*> chunks;
  for (const std::uint64_t end = address + size; address < end; address += chunks.back()->size()) {
    Mapping* const chunk = space.find(address);
    if (chunk == nullptr || chunk->kind != Kind::vmm || chunk->address != address ||
        chunk->size() > end - address) {
      return {};
    }
    chunks.push_back(chunk);
  }
  return chunks;
}

}  // namespace

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  RETURN_IF_FAILED(in_context());
  const std::lock_guard lock(space.mutex);
  const Mapping* const mapping = space.find(address);
  if (mapping == nullptr || mapping->kind != Kind::legacy) return CUDA_ERROR_INVALID_VALUE;
  *handle = {};
  std::memcpy(handle, &mapping->allocation->share(), sizeof(Ticket));
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned flags) {
  RETURN_IF_FAILED(in_context());
  Ticket ticket;
  std::memcpy(static_cast<void*>(&ticket), &handle, sizeof ticket);
  if (flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS || ticket.handle_types != 0)
    return CUDA_ERROR_INVALID_VALUE;
  if (ticket.owner == getpid()) return CUDA_ERROR_INVALID_CONTEXT;
  const std::lock_guard lock(space.mutex);
  for (auto& [start, mapping] : space.mappings) {
    const Ticket& open = mapping.allocation->ticket();
    if (open.owner == ticket.owner && open.offset == ticket.offset &&
        mapping.readers == 1U << current_gpu()) {
      ++mapping.opens;
      *address = start;
      return CUDA_SUCCESS;
    }
  }
  std::shared_ptr<Allocation> allocation = Allocation::open(ticket, true);
  if (!allocation) return CUDA_ERROR_INVALID_VALUE;
  *address = space.add(Kind::opened, std::move(allocation)).address;
  return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  RETURN_IF_FAILED(in_context());
  const std::lock_guard lock(space.mutex);
  Mapping* const mapping = space.find(address);
  if (mapping == nullptr || mapping->kind != Kind::opened || mapping->address != address) {
    misuse("closing a block that is not open");
  }
  if (--mapping->opens == 0) space.remove(*mapping);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags /*option*/) {
  *bytes = granularity;
  return is_gpu(properties->location) ? initialised() : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t size,
                     const CUmemAllocationProp* properties, unsigned long long /*flags*/) {
  RETURN_IF_FAILED(in_context());
  RETURN_IF_FAILED(permitted(properties->requestedHandleTypes));
  if (size == 0 || size % granularity != 0 || properties->type != CU_MEM_ALLOCATION_TYPE_PINNED ||
      !is_gpu(properties->location)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (size > gpu_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::lock_guard lock(space.mutex);
  *handle = add_reference(
      std::make_shared<Allocation>(size, properties->location.id, properties->requestedHandleTypes));
  return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle* handle, void* address) {
  RETURN_IF_FAILED(in_context());
  const std::lock_guard lock(space.mutex);
  const Mapping* const mapping = space.find(reinterpret_cast<std::uint64_t>(address));
  if (mapping == nullptr || mapping->kind != Kind::vmm) return CUDA_ERROR_INVALID_VALUE;
  *handle = add_reference(mapping->allocation);
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const std::lock_guard lock(space.mutex);
  references.erase(reference_of(handle));
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void* shareable, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType type, unsigned long long /*flags*/) {
  RETURN_IF_FAILED(in_context());
  const std::lock_guard lock(space.mutex);
  Allocation& allocation = *reference_of(handle)->second.allocation;
  if ((allocation.exportable_types() & type) == 0) return CUDA_ERROR_INVALID_VALUE;
  const Ticket& ticket = allocation.share();
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    std::memcpy(shareable, &ticket, sizeof ticket);
    return CUDA_SUCCESS;
  }
  const int file = memfd_create("cuda-double-handle", 0);
  if (file < 0 || write(file, &ticket, sizeof ticket) != sizeof ticket) return CUDA_ERROR_OPERATING_SYSTEM;
  *static_cast<int*>(shareable) = file;
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle* handle, void* shareable,
                                        CUmemAllocationHandleType type) {
  RETURN_IF_FAILED(in_context());
  RETURN_IF_FAILED(permitted(type));
  Ticket ticket;
  if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
    std::memcpy(static_cast<void*>(&ticket), shareable, sizeof ticket);
  } else if (pread(static_cast<int>(reinterpret_cast<std::intptr_t>(shareable)), &ticket, sizeof ticket, 0) !=
             sizeof ticket) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  std::shared_ptr<Allocation> allocation = Allocation::open(ticket, false);
  if (!allocation || (ticket.handle_types & type) == 0) return CUDA_ERROR_INVALID_VALUE;
  const std::lock_guard lock(space.mutex);
  *handle = add_reference(std::move(allocation));
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t size, std::size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  RETURN_IF_FAILED(in_context());
  if (size == 0 || size % granularity != 0) return CUDA_ERROR_INVALID_VALUE;
  *address = reserve_addresses(size);
  if (*address == 0) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::lock_guard lock(space.mutex);
  space.reservations.emplace(*address, size);
  reservation_counts.emplace_back();
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t size) {
  const std::lock_guard lock(space.mutex);
  const auto found = space.reservations.find(address);
  if (found == space.reservations.end() || found->second != size || any_mapped(address, size)) {
    misuse("freeing addresses that are still mapped, or not one whole reservation");
  }
  space.reservations.erase(found);
  reservation_counts.pop_back();
  free_addresses(address, size);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, std::size_t size, std::size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  RETURN_IF_FAILED(in_context());
  const std::lock_guard lock(space.mutex);
  const std::shared_ptr<Allocation>& allocation = reference_of(handle)->second.allocation;
  if (offset != 0 || size != allocation->ticket().size) return CUDA_ERROR_NOT_SUPPORTED;
  const auto after = space.reservations.upper_bound(address);
  if (after == space.reservations.begin()) return CUDA_ERROR_INVALID_VALUE;
  const auto [start, reserved] = *std::prev(after);
  if ((address - start) % granularity != 0 || address - start + size > reserved ||
      any_mapped(address, size)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  space.add(Kind::vmm, allocation, address);
  return CUDA_SUCCESS;
}

// Does not wait for the streams, so work that is still queued faults.
CUresult cuMemUnmap(CUdeviceptr address, std::size_t size) {
  const std::lock_guard lock(space.mutex);
  const std::vector<Mapping*> chunks = chunks_of(address, size);
  for (const Mapping* chunk : chunks) space.remove(*chunk);
  return chunks.empty() ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr address, std::size_t size, const CUmemAccessDesc* rights,
                        std::size_t count) {
  RETURN_IF_FAILED(in_context());
  const std::lock_guard lock(space.mutex);
  const std::vector<Mapping*> chunks = chunks_of(address, size);
  for (const CUmemAccessDesc& right : std::span(rights, count)) {
    if (chunks.empty() || !is_gpu(right.location)) return CUDA_ERROR_INVALID_VALUE;
    const unsigned gpu = 1U << right.location.id;
    for (Mapping* chunk : chunks) {
      chunk->readers = (chunk->readers & ~gpu) | (right.flags != CU_MEM_ACCESS_FLAGS_PROT_NONE ? gpu : 0);
      chunk->writers =
          (chunk->writers & ~gpu) | (right.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? gpu : 0);
    }
  }
  return CUDA_SUCCESS;
}
