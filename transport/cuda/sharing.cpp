#include "transport/cuda/sharing.hpp"

#include <fcntl.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>

#include "kvferry/outcome.hpp"
#include "transport/cuda/driver.hpp"
#include "transport/cuda/virtual_range.hpp"

namespace kvferry::cuda {
namespace {

static_assert(sizeof(CUmemFabricHandle) == sizeof(Description::Handle));

std::string_view why_not(const MemoryFacts& facts, HandleKind kind) {
  if (kind == HandleKind::legacy_ipc) return "legacy IPC needs memory within one cudaMalloc block";
  if (!facts.vmm) return "FABRIC handles and descriptors need VMM memory, such as expandable segments";
  if (kind == HandleKind::fabric)
    return "it was allocated without FABRIC handles, which need an IMEX channel";
  return "it was imported, or allocated without POSIX descriptors as a handle type";
}

void export_chunk(const Block& block, CUmemAllocationHandleType type, void* shareable) {
  CUmemGenericAllocationHandle handle = 0;
  check(driver().cuMemRetainAllocationHandle(&handle, pointer_to(block.address)), "find a VMM chunk");
  const CUresult result = driver().cuMemExportToShareableHandle(shareable, handle, type, 0);
  driver().cuMemRelease(handle);
  check(result, "export a VMM chunk");
}

void import_chunk(VirtualRange& range, CUmemAllocationHandleType type, void* shareable, std::uint64_t size) {
  CUmemGenericAllocationHandle handle = 0;
  check(driver().cuMemImportFromShareableHandle(&handle, shareable, type), "import a VMM chunk");
  range.append(handle, size);
}

[[noreturn]] void throw_malformed() {
  throw Error(Status::mismatch, "the description of GPU memory is malformed");
}

// Returns the size of all the blocks.
std::uint64_t validate(const Description& description) {
  std::uint64_t total = 0;
  for (const std::uint64_t size : description.block_sizes) {
    if (size == 0 || size > Description::max_bytes - total) throw_malformed();
    total += size;
  }
  const std::size_t blocks = description.block_sizes.size();
  if (description.kind > HandleKind::legacy_ipc ||
      (description.kind == HandleKind::legacy_ipc && blocks != 1) ||
      description.handles.size() + description.descriptor_count() != blocks || description.size == 0 ||
      description.size > total || description.offset > total - description.size) {
    throw_malformed();
  }
  return total;
}

// The driver counts how often a context has opened a block, and unmaps it at the last close.
GpuMemory open_legacy(const Gpu& gpu, const Description& description) {
  CUdeviceptr address = 0;
  check(driver().cuIpcOpenMemHandle(&address, std::bit_cast<CUipcMemHandle>(description.handles.front()),
                                    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
        "open another process's GPU memory");
  const std::shared_ptr<void> owner(pointer_to(address), [&gpu, address](void*) {
    release_on(gpu, [=] { driver().cuIpcCloseMemHandle(address); });
  });
  CUdeviceptr base = 0;
  std::size_t size = 0;
  check(driver().cuMemGetAddressRange(&base, &size, address), "measure another process's GPU memory");
  if (description.offset + description.size > base + size - address) throw_malformed();
  return {{pointer_to(address + description.offset), description.size}, owner};
}

}  // namespace

Export::Export(std::span<const std::byte> bytes, HandleKind kind) : facts_(classify(bytes)) {
  if (facts_.kind != MemoryKind::device)
    throw Error(Status::invalid_argument, "only GPU memory can be exported");
  if (std::ranges::count(facts_.handle_kinds, kind) == 0) {
    throw Error(Status::unavailable, fmt::format("cannot export this GPU memory: {}", why_not(facts_, kind)));
  }
  description_ = {kind, facts_.gpu->uuid, address_of(bytes.data()) - facts_.blocks.front().address,
                  bytes.size()};
  const CurrentContext current(*facts_.gpu);
  for (const Block& block : facts_.blocks) {
    description_.block_sizes.push_back(block.size);
    if (kind == HandleKind::fabric) {
      export_chunk(block, CU_MEM_HANDLE_TYPE_FABRIC, description_.handles.emplace_back().data());
    } else if (kind == HandleKind::legacy_ipc) {
      CUipcMemHandle handle{};
      check(driver().cuIpcGetMemHandle(&handle, block.address), "export a cudaMalloc block");
      description_.handles.push_back(std::bit_cast<Description::Handle>(handle));
    }
  }
}

Descriptor Export::descriptor(std::size_t block) const {
  if (block >= description_.descriptor_count()) {
    throw Error(Status::invalid_argument, fmt::format("the export has no descriptor {}", block));
  }
  if (!unchanged(*facts_.gpu, {&facts_.blocks[block], 1})) {
    throw Error(Status::cancelled, "the GPU memory was freed or remapped after it was exported");
  }
  const CurrentContext current(*facts_.gpu);
  int number = -1;
  export_chunk(facts_.blocks[block], CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, &number);
  fcntl(number, F_SETFD, FD_CLOEXEC);
  return {number, "export a VMM chunk"};
}

Import::Import(const Gpu& gpu, Description description) : gpu_(&gpu), description_(std::move(description)) {
  const std::uint64_t total = validate(description_);
  if (description_.kind == HandleKind::legacy_ipc) return;
  const CurrentContext current(gpu);
  range_ = std::make_shared<VirtualRange>(gpu, total);
  for (std::size_t block = 0; block < description_.handles.size(); ++block) {
    import_chunk(*range_, CU_MEM_HANDLE_TYPE_FABRIC, description_.handles[block].data(),
                 description_.block_sizes[block]);
  }
}

void Import::add(int descriptor) {
  if (missing_descriptors() == 0) throw Error(Status::mismatch, "the peer sent too many descriptors");
  const CurrentContext current(*gpu_);
  import_chunk(*range_, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, pointer_to(descriptor),
               description_.block_sizes[added_]);
  ++added_;
}

GpuMemory Import::finish() const {
  if (missing_descriptors() > 0) {
    throw Error(Status::invalid_argument,
                fmt::format("the import lacks {} descriptors", missing_descriptors()));
  }
  const CurrentContext current(*gpu_);
  if (!range_) return open_legacy(*gpu_, description_);
  range_->grant_access();
  return {{range_->data() + description_.offset, description_.size}, range_};
}

}  // namespace kvferry::cuda
