// Takes the place of nccl.cpp in a build without NCCL's header.
#include "kvferry/outcome.hpp"
#include "transport/cuda/nccl.hpp"

namespace kvferry::cuda {
namespace {

[[noreturn]] void absent() {
  throw Error(
      Status::unavailable,
      "this build of kvferry cannot use NCCL: it was made without the CUDA toolkit or without nccl.h");
}

}  // namespace

int load_nccl(bool) { absent(); }
std::string make_nccl_id() { absent(); }

Communicator::Communicator(const Gpu& gpu, const std::string&, std::uint32_t, std::uint32_t) : gpu_(gpu) {
  absent();
}
Communicator::Communicator(const Gpu& gpu, ncclComm*, std::uint32_t, std::uint32_t) : gpu_(gpu) { absent(); }
void Communicator::broadcast(std::span<const NcclBroadcast>, const Stream&) { absent(); }
bool Communicator::busy() const { absent(); }
void Communicator::finalize() { absent(); }
void Communicator::destroy() { absent(); }
void Communicator::abort() {}  // Never reached.

}  // namespace kvferry::cuda
