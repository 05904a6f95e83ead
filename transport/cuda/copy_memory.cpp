#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

#include "kvferry/gpu.hpp"
#include "kvferry/outcome.hpp"
#include "transport/cuda/classify.hpp"

namespace kvferry {
namespace {

using cuda::MemoryKind;

constexpr std::size_t bounce_bytes = 4 << 20;

// Kept, because freeing pinned memory waits for the whole GPU.
struct Copier {
  explicit Copier(const cuda::Gpu& gpu)
      : stream(gpu), copied(gpu), bounce(cuda::allocate_pinned(gpu, bounce_bytes)) {}

  void copy(void* to, const void* from, std::size_t bytes) const {
    stream.copy(to, from, bytes);
    copied.record(stream);
    copied.wait();
  }

  std::mutex mutex;
  cuda::Stream stream;
  cuda::Event copied;
  GpuMemory bounce;
};

Copier& copier_of(const cuda::Gpu& gpu) {
  static std::mutex mutex;
  static std::map<int, Copier> copiers;
  const std::lock_guard lock(mutex);
  return copiers.try_emplace(gpu.ordinal, gpu).first->second;
}

}  // namespace

int gpu_count() { return cuda::count_gpus(); }

void copy_memory(std::span<std::byte> to, std::span<const std::byte> from) {
  if (to.size() != from.size()) {
    throw Error(Status::invalid_argument,
                fmt::format("cannot copy {} bytes into {}", from.size(), to.size()));
  }
  if (to.empty()) return;
  const cuda::MemoryFacts target = cuda::classify(to);
  const cuda::MemoryFacts source = cuda::classify(from);
  const cuda::Gpu* const gpu = target.gpu != nullptr ? target.gpu : source.gpu;
  if (gpu == nullptr) return void(std::memmove(to.data(), from.data(), to.size()));

  if (source.gpu != nullptr && source.gpu != gpu) {  // Neither GPU need have access to the other.
    std::vector<std::byte> between(from.size());
    copy_memory(between, from);
    return copy_memory(to, between);
  }
  Copier& copier = copier_of(*gpu);
  const std::lock_guard lock(copier.mutex);
  if (target.kind != MemoryKind::host && source.kind != MemoryKind::host) {
    return copier.copy(to.data(), from.data(), to.size());
  }
  std::byte* const bounce = copier.bounce.data();
  for (std::size_t at = 0; at < to.size(); at += bounce_bytes) {
    const std::size_t size = std::min(bounce_bytes, to.size() - at);
    if (source.kind == MemoryKind::host) {
      std::memcpy(bounce, &from[at], size);
      copier.copy(&to[at], bounce, size);
    } else {
      copier.copy(bounce, &from[at], size);
      std::memcpy(&to[at], bounce, size);
    }
  }
}

GpuMemory allocate_pinned_memory(int device, std::size_t bytes) {
  return cuda::allocate_pinned(cuda::open_gpu(device), bytes);
}

}  // namespace kvferry
