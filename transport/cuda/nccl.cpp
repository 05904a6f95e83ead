#include "transport/cuda/nccl.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <nccl.h>

#include <boost/algorithm/hex.hpp>

#include "kvferry/outcome.hpp"
#include "support/library.hpp"
#include "transport/cuda/driver.hpp"

#define KVFERRY_NCCL_FUNCTIONS(X) \
  X(ncclBroadcast)                \
  X(ncclCommAbort)                \
  X(ncclCommCount)                \
  X(ncclCommCuDevice)             \
  X(ncclCommDestroy)              \
  X(ncclCommFinalize)             \
  X(ncclCommGetAsyncError)        \
  X(ncclCommInitRankConfig)       \
  X(ncclCommUserRank)             \
  X(ncclGetErrorString)           \
  X(ncclGetUniqueId)              \
  X(ncclGetVersion)               \
  X(ncclGroupEnd)                 \
  X(ncclGroupStart)

namespace kvferry::cuda {
namespace {

struct Nccl {
#define KVFERRY_MEMBER(name) decltype(&::name) name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  KVFERRY_NCCL_FUNCTIONS(KVFERRY_MEMBER)
#undef KVFERRY_MEMBER
};

// The loader gives the copy that the process has under this name, wherever that came from.
const Nccl& nccl() {
  static const Nccl loaded = [] {
    const Library library(nccl_library);
    Nccl table;
#define KVFERRY_BIND(name) library.bind(table.name, #name);
    KVFERRY_NCCL_FUNCTIONS(KVFERRY_BIND)
#undef KVFERRY_BIND
    return table;
  }();
  return loaded;
}

void check(ncclResult_t result, std::string_view what) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw Error(result == ncclRemoteError ? Status::peer_lost : Status::failed,
              fmt::format("NCCL cannot {}: {}", what, nccl().ncclGetErrorString(result)));
}

}  // namespace

int load_nccl(bool only_if_loaded) {
  if (only_if_loaded && dlopen(nccl_library, RTLD_NOW | RTLD_NOLOAD) == nullptr) {
    throw Error(
        Status::unavailable,
        fmt::format("a borrowed communicator needs the {} that made it, and this process has loaded none",
                    nccl_library));
  }
  int version = 0;
  check(nccl().ncclGetVersion(&version), "tell its version");
  return version;
}

std::string make_nccl_id() {
  ncclUniqueId id{};
  check(nccl().ncclGetUniqueId(&id), "make a unique id");
  return boost::algorithm::hex(std::string(id.internal, sizeof id.internal));
}

Communicator::Communicator(const Gpu& gpu, const std::string& id, std::uint32_t size, std::uint32_t rank)
    : gpu_(gpu), owned_(true) {
  ncclUniqueId unique{};
  if (id.size() != 2 * sizeof unique.internal ||
      id.find_first_not_of("0123456789ABCDEF") != std::string::npos)
    throw Error(Status::mismatch, "rank 0 sent no NCCL unique id");
  boost::algorithm::unhex(id, &unique.internal[0]);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;  // Only then can it be aborted safely.
  const CurrentContext current(gpu);
  check(nccl().ncclCommInitRankConfig(&handle_, static_cast<int>(size), unique, static_cast<int>(rank),
                                      &config),
        "make a communicator");
}

Communicator::Communicator(const Gpu& gpu, ncclComm* borrowed, std::uint32_t size, std::uint32_t rank)
    : gpu_(gpu), handle_(borrowed) {
  if (borrowed == nullptr) throw Error(Status::invalid_argument, "the borrowed communicator is null");
  int its_size = 0;
  int its_rank = 0;
  int its_gpu = 0;
  check(nccl().ncclCommCount(handle_, &its_size), "read a communicator's size");
  check(nccl().ncclCommUserRank(handle_, &its_rank), "read a communicator's rank");
  check(nccl().ncclCommCuDevice(handle_, &its_gpu), "read a communicator's GPU");
  if (std::cmp_not_equal(its_size, size) || std::cmp_not_equal(its_rank, rank) || its_gpu != gpu.ordinal) {
    throw Error(
        Status::invalid_argument,
        fmt::format("the borrowed communicator is rank {} of {} on GPU {}, not rank {} of {} on GPU {}",
                    its_rank, its_size, its_gpu, rank, size, gpu.ordinal));
  }
}

void Communicator::broadcast(std::span<const NcclBroadcast> broadcasts, const Stream& stream) {
  const CurrentContext current(gpu_);
  check(nccl().ncclGroupStart(), "start a group");
  ncclResult_t result = ncclSuccess;
  for (const NcclBroadcast& each : broadcasts) {
    if (result != ncclSuccess && result != ncclInProgress) break;
    result = nccl().ncclBroadcast(each.from, each.to, each.bytes, ncclUint8, static_cast<int>(each.root),
                                  handle_, stream.handle());
  }
  const ncclResult_t ended =
      nccl().ncclGroupEnd();  // Also after a failure, or the thread stays in the group.
  check(result, "broadcast");
  check(ended, "broadcast");
}

bool Communicator::busy() const {
  if (handle_ == nullptr) return false;
  ncclResult_t state = ncclSuccess;
  check(nccl().ncclCommGetAsyncError(handle_, &state), "read a communicator's state");
  check(state, "go on");
  return state == ncclInProgress;
}

void Communicator::finalize() {
  const CurrentContext current(gpu_);
  if (owned_ && handle_ != nullptr) check(nccl().ncclCommFinalize(handle_), "finish a communicator");
}

void Communicator::destroy() {
  const CurrentContext current(gpu_);
  if (owned_ && handle_ != nullptr)
    check(nccl().ncclCommDestroy(std::exchange(handle_, nullptr)), "destroy a communicator");
}

void Communicator::abort() {
  if (!owned_ || handle_ == nullptr) return;
  release_on(gpu_, [handle = std::exchange(handle_, nullptr)] { nccl().ncclCommAbort(handle); });
}

}  // namespace kvferry::cuda
