// Takes the place of every file that needs the CUDA toolkit, in a build without it.
#include "kvferry/outcome.hpp"
#include "transport/cuda/classify.hpp"
#include "transport/cuda/direct.hpp"
#include "transport/cuda/launch.hpp"
#include "transport/cuda/sharing.hpp"

namespace kvferry::cuda {
namespace {

[[noreturn]] void absent() {
  throw Error(
      Status::unavailable,
      "this build of kvferry cannot use GPU memory: it was made without the CUDA toolkit (12.3 or later)");
}

}  // namespace

MemoryFacts classify(std::span<const std::byte> bytes) {
  if (!bytes.empty() && memory_kind_at(bytes.data()) == MemoryKind::device) absent();
  return {};
}
bool unchanged(const Gpu&, std::span<const Block>) { absent(); }

int count_gpus() { absent(); }
const Gpu& open_gpu(int) { absent(); }
CurrentContext::CurrentContext(const Gpu&) { absent(); }
CurrentContext::~CurrentContext() {}  // Never reached.
GpuMemory allocate_device(const Gpu&, std::size_t) { absent(); }
GpuMemory allocate_pinned(const Gpu&, std::size_t) { absent(); }
std::uint64_t mapped_address(const Gpu&, const void*) { absent(); }

Stream::Stream(const Gpu& gpu) : gpu_(&gpu) { absent(); }
void Stream::copy(void*, const void*, std::size_t) const { absent(); }
void Stream::wait_for(const Event&) const { absent(); }

Event::Event(const Gpu& gpu) : gpu_(&gpu) { absent(); }
void Event::record(const Stream&) const { absent(); }
bool Event::done() const { absent(); }
bool Event::over() const { absent(); }
void Event::wait() const { absent(); }

NicWrites nic_writes(const Gpu&) { absent(); }
void flush_nic_writes(const Gpu&) { absent(); }
DmaBuf export_dma_buf(std::span<const std::byte>, const MemoryFacts&) { absent(); }
std::string pci_address(const Gpu&) { absent(); }

CUfunc_st* load_kernel(const Gpu&) { absent(); }
void launch(CUfunc_st*, const Stream&, kernel::Move, unsigned) { absent(); }

GpuMemory allocate_shareable(const Gpu&, std::size_t, std::size_t) { absent(); }
Export::Export(std::span<const std::byte>, HandleKind) { absent(); }
Descriptor Export::descriptor(std::size_t) const { absent(); }
Import::Import(const Gpu& gpu, Description description) : gpu_(&gpu), description_(std::move(description)) {
  absent();
}
void Import::add(int) { absent(); }
GpuMemory Import::finish() const { absent(); }

}  // namespace kvferry::cuda
