#include "memory.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>

namespace kvferry::doubles {
namespace {

using Kind = Mapping::Kind;

// One sparse file holds every allocation, and no offset is used twice.
int own_file() {
  static const int file = [] {
    const int made = memfd_create("cuda-double", MFD_CLOEXEC);
    if (made < 0 || ftruncate(made, off_t{1} << 46U) != 0) misuse("cannot make the memory file");
    return made;
  }();
  return file;
}

Ticket new_ticket(std::size_t size, int gpu, unsigned handle_types) {
  static std::atomic<std::uint64_t> used = 0;
  const std::uint64_t offset = used.fetch_add((size / granularity + 1) * granularity);
  return {Ticket::valid, offset, size, getpid(), own_file(), gpu, handle_types};
}

flock lock_of(const Ticket& ticket, short type) {
  flock lock{};
  lock.l_type = type;
  lock.l_start = static_cast<off_t>(ticket.offset);
  lock.l_len = 1;
  return lock;
}

std::atomic<long> allocations = 0;

bool on_host(Kind kind) { return kind == Kind::pinned || kind == Kind::managed; }

CUresult allocate(Kind kind, std::size_t size, CUdeviceptr* address) {
  RETURN_IF_FAILED(unsafe_call());
  if (size == 0) return CUDA_ERROR_INVALID_VALUE;
  if (size > gpu_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  ++allocations;
  const std::lock_guard lock(space.mutex);
  *address = space.add(kind, std::make_shared<Allocation>(size, current_gpu(), 0)).address;
  return CUDA_SUCCESS;
}

CUresult release(std::uint64_t address, std::initializer_list<Kind> kinds) {
  if (const CUresult state = unsafe_call(); state != CUDA_SUCCESS && state != fault) return state;
  wait_for_all_streams();  // As the driver does.
  const std::lock_guard lock(space.mutex);
  const Mapping* const mapping = space.find(address);
  if (mapping == nullptr || mapping->address != address || std::ranges::count(kinds, mapping->kind) == 0) {
    misuse("freeing memory that was not allocated in that way");
  }
  if (mapping->allocation->open_elsewhere()) misuse("freeing a block that another process has open");
  space.remove(*mapping);
  return CUDA_SUCCESS;
}

// Shortens `size` to what is contiguous. Null if the GPU's copy engine cannot go there.
std::byte* copy_end(std::uint64_t address, std::size_t& size, unsigned Mapping::* rights, int gpu) {
  const Mapping* const mapping = space.find(address);
  if (mapping == nullptr || (mapping->kind == Kind::vmm && (mapping->*rights >> gpu & 1U) == 0))
    return nullptr;
  size = std::min(size, mapping->address + mapping->size() - address);
  return mapping->allocation->bytes() + (address - mapping->address);
}

bool walk_copy(std::uint64_t to, std::uint64_t from, std::size_t size, int gpu, bool really) {
  const std::lock_guard lock(space.mutex);
  for (std::size_t done = 0, part = 0; done < size; done += part) {
    part = size - done;
    std::byte* const target = copy_end(to + done, part, &Mapping::writers, gpu);
    const std::byte* const source = copy_end(from + done, part, &Mapping::readers, gpu);
    if (target == nullptr || source == nullptr) return false;
    if (really) std::memcpy(target, source, part);
  }
  return true;
}

template <class T>
void put(void* place, T value) {
  std::memcpy(place, &value, sizeof value);
}

void answer(void* place, CUpointer_attribute attribute, const Mapping* mapping) {
  const auto is = [&](Kind kind) { return mapping != nullptr && mapping->kind == kind; };
  // For VMM memory the range is the reservation, not the chunk.
  std::pair<std::uint64_t, std::uint64_t> range;
  if (mapping != nullptr) range = {mapping->address, mapping->size()};
  if (is(Kind::vmm)) range = *std::prev(space.reservations.upper_bound(mapping->address));
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      if (mapping == nullptr) return put(place, 0U);
      return put(place, is(Kind::pinned) ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return put(place, mapping != nullptr ? mapping->allocation->ticket().gpu : CU_DEVICE_INVALID);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
      return put(place, mapping != nullptr ? mapping->buffer_id : 0);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      return put(place, is(Kind::managed));
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
      return put(place, is(Kind::legacy));
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return put(place, mapping != nullptr ? mapping->allocation->exportable_types() : 0);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return put(place, range.first);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return put(place, range.second);
    default:
      misuse("this pointer attribute is not modelled");
  }
}

}  // namespace

AddressSpace& space = *new AddressSpace;

Allocation::Allocation(std::size_t size, int gpu, unsigned handle_types)
    : Allocation(new_ticket(size, gpu, handle_types), own_file(), false) {}

// The lock belongs to the open file, which the mapping keeps alive, so it goes with it or with the process.
Allocation::Allocation(const Ticket& ticket, int file, bool announced)
    : ticket_(ticket),
      bytes_(static_cast<std::byte*>(mmap(nullptr, ticket.size, PROT_READ | PROT_WRITE, MAP_SHARED, file,
                                          static_cast<off_t>(ticket.offset)))),
      imported_(file != own_file()) {
  const flock lock = lock_of(ticket, F_RDLCK);
  if (bytes_ == MAP_FAILED || (announced && fcntl(file, F_OFD_SETLK, &lock) != 0))
    misuse("cannot map memory");
}

Allocation::~Allocation() {
  if (!imported_ && !shared_) madvise(bytes_, ticket_.size, MADV_REMOVE);
  munmap(bytes_, ticket_.size);
}

std::shared_ptr<Allocation> Allocation::open(const Ticket& ticket, bool announced) {
  if (ticket.magic != Ticket::valid) return nullptr;
  const std::string path = "/proc/" + std::to_string(ticket.owner) + "/fd/" + std::to_string(ticket.file);
  const int file = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return nullptr;
  auto allocation = std::make_shared<Allocation>(ticket, file, announced);
  close(file);
  return allocation;
}

const Ticket& Allocation::share() {
  shared_ = true;
  return ticket_;
}

bool Allocation::open_elsewhere() const {
  flock lock = lock_of(ticket_, F_WRLCK);
  return fcntl(own_file(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

Mapping& AddressSpace::add(Kind kind, std::shared_ptr<Allocation> allocation, std::uint64_t address) {
  if (on_host(kind)) address = reinterpret_cast<std::uint64_t>(allocation->bytes());
  if (address == 0) address = reserve_addresses(allocation->ticket().size);
  Mapping& mapping = mappings[address];
  mapping.kind = kind;
  mapping.allocation = std::move(allocation);
  mapping.address = address;
  mapping.buffer_id = ++last_buffer_id;
  if (kind != Kind::vmm) mapping.readers = mapping.writers = on_host(kind) ? ~0U : 1U << current_gpu();
  return mapping;
}

void AddressSpace::remove(const Mapping& mapping) {
  const std::uint64_t address = mapping.address;
  if (mapping.kind == Kind::legacy || mapping.kind == Kind::opened) free_addresses(address, mapping.size());
  mappings.erase(address);
}

Mapping* AddressSpace::find(std::uint64_t address) {
  const auto after = mappings.upper_bound(address);
  if (after == mappings.begin()) return nullptr;
  Mapping& mapping = std::prev(after)->second;
  return address - mapping.address < mapping.size() ? &mapping : nullptr;
}

// A spare page keeps an overrun from reaching the next allocation.
std::uint64_t reserve_addresses(std::size_t size) {
  void* const start = mmap(nullptr, size + 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start != MAP_FAILED ? reinterpret_cast<std::uint64_t>(start) : 0;
}

void free_addresses(std::uint64_t address, std::size_t size) { munmap(as_pointer(address), size + 1); }

}  // namespace kvferry::doubles

using namespace kvferry::doubles;

extern "C" [[gnu::visibility("default")]] long kvferry_double_allocations() { return allocations; }

CUresult cuMemAlloc(CUdeviceptr* address, std::size_t size) { return allocate(Kind::legacy, size, address); }

CUresult cuMemAllocManaged(CUdeviceptr* address, std::size_t size, unsigned /*flags*/) {
  return allocate(Kind::managed, size, address);
}

CUresult cuMemHostAlloc(void** data, std::size_t size, unsigned /*flags*/) {
  CUdeviceptr address = 0;
  RETURN_IF_FAILED(allocate(Kind::pinned, size, &address));
  *data = as_pointer(address);
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) { return release(address, {Kind::legacy, Kind::managed}); }
CUresult cuMemFreeHost(void* data) { return release(reinterpret_cast<std::uint64_t>(data), {Kind::pinned}); }

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* data, unsigned /*flags*/) {
  RETURN_IF_FAILED(in_context());
  *address = reinterpret_cast<CUdeviceptr>(data);
  const std::lock_guard lock(space.mutex);
  const Mapping* const mapping = space.find(*address);
  return mapping != nullptr && mapping->kind == Kind::pinned ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, std::size_t* size, CUdeviceptr address) {
  RETURN_IF_FAILED(in_context());
  const std::lock_guard lock(space.mutex);
  const Mapping* const mapping = space.find(address);
  if (mapping == nullptr || (mapping->kind == Kind::vmm && (mapping->readers >> current_gpu() & 1U) == 0)) {
    return CUDA_ERROR_NOT_FOUND;
  }
  *base = mapping->address;
  *size = mapping->size();
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  RETURN_IF_FAILED(initialised());
  const std::lock_guard lock(space.mutex);
  if (space.find(address) == nullptr) return CUDA_ERROR_INVALID_VALUE;
  answer(value, attribute, space.find(address));
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  RETURN_IF_FAILED(initialised());
  const std::lock_guard lock(space.mutex);
  for (unsigned i = 0; i < count; ++i) answer(values[i], attributes[i], space.find(address));
  return CUDA_SUCCESS;
}

// Refuses pageable memory, for which the driver would make the caller wait.
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream stream) {
  RETURN_IF_FAILED(in_context());
  const int gpu = current_gpu();
  if (!walk_copy(to, from, size, gpu, false)) return CUDA_ERROR_INVALID_VALUE;
  return enqueue(stream, [=] {
    if (!walk_copy(to, from, size, gpu, true)) misuse("memory was unmapped under a copy");
  });
}
