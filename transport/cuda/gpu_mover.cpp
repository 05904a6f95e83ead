#include "kvferry/gpu_mover.hpp"

#include <fmt/core.h>

#include "kvferry/outcome.hpp"
#include "transport/cuda/classify.hpp"
#include "transport/cuda/mover.hpp"
#include "transport/extent.hpp"

namespace kvferry {
namespace {

cuda::Range all_of(std::uint64_t to_bytes, std::uint64_t from_bytes) {
  if (to_bytes != from_bytes) {
    throw Error(Status::invalid_argument, fmt::format("cannot copy {} bytes into {}", from_bytes, to_bytes));
  }
  return {0, to_bytes};
}

}  // namespace

struct GpuMover::State {
  explicit State(const cuda::Gpu& device) : gpu(device), drained(device), mover(cuda::Stream(device)) {}

  // A bad address in a kernel would end all CUDA work in the process.
  [[nodiscard]] cuda::Flat reach(std::span<const std::byte> bytes) const {
    const cuda::MemoryFacts facts = cuda::classify(bytes);
    if (facts.kind == cuda::MemoryKind::pinned) return {cuda::mapped_address(gpu, bytes.data()), true};
    if (facts.gpu == &gpu || bytes.empty()) return {cuda::address_of(bytes.data()), false};
    throw Error(Status::invalid_argument,
                fmt::format("the memory is neither pinned nor on GPU {}", gpu.ordinal));
  }

  const cuda::Gpu& gpu;
  cuda::Event drained;
  cuda::Mover mover;
};

GpuMover::GpuMover(int device) : state_(std::make_unique<State>(cuda::open_gpu(device))) {}
GpuMover::~GpuMover() = default;

GpuPieces GpuMover::upload(const Pieces& pieces, std::span<std::byte> pool) {
  for (const Extent& extent : measure(pieces).extents) check_within(extent, pool.size());
  const std::vector bases(pieces.fields.size(), state_->reach(pool).address);
  return GpuPieces(std::make_shared<const cuda::DeviceSide>(state_->mover.upload(pieces, bases)));
}

void GpuMover::copy(std::span<std::byte> to, const GpuPieces& from) {
  state_->mover.gather(*from.side_, all_of(to.size(), from.side_->bytes()), state_->reach(to));
}

void GpuMover::copy(const GpuPieces& to, std::span<const std::byte> from) {
  state_->mover.scatter(state_->reach(from), *to.side_, all_of(to.side_->bytes(), from.size()));
}

void GpuMover::copy(const GpuPieces& to, const GpuPieces& from) {
  state_->mover.copy(*from.side_, *to.side_, all_of(to.side_->bytes(), from.side_->bytes()));
}

void GpuMover::copy(std::span<std::byte> to, std::span<const std::byte> from) {
  state_->mover.stream().copy(cuda::pointer_to(state_->reach(to).address),
                              cuda::pointer_to(state_->reach(from).address),
                              all_of(to.size(), from.size()).end);
}

void GpuMover::wait() {
  state_->drained.record(state_->mover.stream());
  state_->drained.wait();
}

}  // namespace kvferry
