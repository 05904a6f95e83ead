#include "transport/cuda/classify.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "kvferry/outcome.hpp"
#include "transport/cuda/driver.hpp"

namespace kvferry::cuda {
namespace {

// Zero where the driver does not know the address.
template <class T>
T attribute(std::uint64_t address, CUpointer_attribute name) {
  std::uint64_t value = 0;  // As wide as any of them.
  void* place = &value;
  check(driver().cuPointerGetAttributes(1, &name, &place, address), "ask the CUDA driver about memory");
  return static_cast<T>(value);
}

bool wholly_pinned(std::uint64_t address, std::uint64_t end) {
  while (address < end) {
    const auto next = attribute<std::uint64_t>(address, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) +
                      attribute<std::uint64_t>(address, CU_POINTER_ATTRIBUTE_RANGE_SIZE);
    if (attribute<unsigned>(address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) != CU_MEMORYTYPE_HOST ||
        next <= address) {
      return false;
    }
    address = next;
  }
  return true;
}

// `facts` describes the blocks before this one.
void add_block(MemoryFacts& facts, std::uint64_t address) {
  CUdeviceptr base = 0;
  std::size_t size = 0;
  if (attribute<unsigned>(address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) != CU_MEMORYTYPE_DEVICE ||
      attribute<int>(address, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) != facts.gpu->ordinal ||
      driver().cuMemGetAddressRange(&base, &size, address) != CUDA_SUCCESS) {
    throw Error(Status::invalid_argument,
                fmt::format("the range starts on GPU {}, which has no accessible memory at {:#x}",
                            facts.gpu->ordinal, address));
  }
  facts.blocks.push_back({base, size, attribute<std::uint64_t>(address, CU_POINTER_ATTRIBUTE_BUFFER_ID)});

  CUmemGenericAllocationHandle handle = 0;
  facts.vmm = facts.vmm && driver().cuMemRetainAllocationHandle(&handle, pointer_to(address)) == CUDA_SUCCESS;
  if (facts.vmm) driver().cuMemRelease(handle);
  const auto allowed =
      facts.vmm ? attribute<unsigned>(address, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES) : 0;
  if ((allowed & CU_MEM_HANDLE_TYPE_FABRIC) == 0) {
    std::erase(facts.handle_kinds, HandleKind::fabric);
  }
  if ((allowed & CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) == 0) {
    std::erase(facts.handle_kinds, HandleKind::posix_descriptor);
  }
}

}  // namespace

MemoryFacts classify(std::span<const std::byte> bytes) {
  const MemoryKind kind = bytes.empty() ? MemoryKind::host : memory_kind_at(bytes.data());
  if (kind == MemoryKind::host) return {};
  const std::uint64_t begin = address_of(bytes.data());
  const std::uint64_t end = begin + std::min<std::uint64_t>(bytes.size(), ~begin);
  if (attribute<bool>(begin, CU_POINTER_ATTRIBUTE_IS_MANAGED)) {
    throw Error(Status::invalid_argument,
                "managed memory (cudaMallocManaged) cannot be used, because its pages migrate and can be "
                "neither shared nor given to a NIC: use device or host memory");
  }
  if (kind == MemoryKind::pinned) return {wholly_pinned(begin, end) ? MemoryKind::pinned : MemoryKind::host};

  MemoryFacts facts{.kind = kind,
                    .gpu = &open_gpu(attribute<int>(begin, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)),
                    .vmm = true,
                    .handle_kinds = {HandleKind::fabric, HandleKind::posix_descriptor}};
  const CurrentContext current(*facts.gpu);
  for (std::uint64_t next = begin; next < end;
       next = facts.blocks.back().address + facts.blocks.back().size) {
    add_block(facts, next);
  }
  // Two cudaMalloc blocks can be neighbours here, but would not be in an importer.
  if (!facts.vmm && facts.blocks.size() == 1 &&
      attribute<bool>(begin, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)) {
    facts.handle_kinds = {HandleKind::legacy_ipc};
  }
  return facts;
}

bool unchanged(const Gpu& gpu, std::span<const Block> blocks) {
  const CurrentContext current(gpu);
  return std::ranges::all_of(blocks, [](const Block& block) {
    return attribute<std::uint64_t>(block.address, CU_POINTER_ATTRIBUTE_BUFFER_ID) == block.buffer_id;
  });
}

}  // namespace kvferry::cuda
