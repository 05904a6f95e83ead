// A strict stand-in for NCCL, on top of the driver's double. What NCCL reports as an error, so does this.
// What it leaves undefined ends the process, as does a communicator that is still open at exit.
#pragma GCC visibility push(default)
#include <cuda.h>
#include <nccl.h>
#pragma GCC visibility pop

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "clique.hpp"

using namespace kvferry::doubles::nccl;

namespace {

struct Broadcast {
  ncclComm_t comm;
  CUdeviceptr from;
  CUdeviceptr to;
  std::size_t bytes;
  int root;
  CUstream stream;
};

// A call that does not block has had no effect until the communicator was asked this many times.
constexpr int polls_in_progress = 2;

thread_local int group_depth = 0;
thread_local std::vector<Broadcast> open_group;
thread_local long broadcasts_of_thread = 0;

void require(CUresult result) {
  if (result != CUDA_SUCCESS) misuse("the driver refused a buffer, a stream or the context");
}

CUcontext current_context() {
  CUcontext context = nullptr;
  require(cuCtxGetCurrent(&context));
  if (context == nullptr) misuse("no GPU is current");
  return context;
}

int current_gpu() {
  CUdeviceptr probe = 0;
  int gpu = 0;
  require(cuMemAlloc(&probe, 1));
  require(cuPointerGetAttribute(&gpu, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, probe));
  require(cuMemFree(probe));
  return gpu;
}

std::size_t place_of(int gpu) {
  const char* const host = std::getenv("NCCL_HOSTID");
  return std::hash<std::string>()(host != nullptr ? host : "") + gpu;
}

}  // namespace

struct ncclComm {  // NOLINT(readability-identifier-naming)
  ncclComm(const Invitation& invitation, int ranks, int own_rank, bool blocks)
      : size(ranks), rank(own_rank), blocking(blocks), clique(invitation, size, rank, place_of(gpu)) {
    require(cuMemHostAlloc(&staging, chunk_bytes, 0));
  }
  ncclComm(const ncclComm&) = delete;
  ncclComm& operator=(const ncclComm&) = delete;
  ~ncclComm() {
    in_context([&] { require(cuMemFreeHost(staging)); });  // That waits for the streams.
  }

  void in_context(const auto& work) const {
    require(cuCtxPushCurrent(context));
    work();
    CUcontext popped = nullptr;
    require(cuCtxPopCurrent(&popped));
  }

  ncclResult_t poll() {
    const std::lock_guard lock(mutex);
    if (state != ncclInProgress || !clique.complete() || --polls_left > 0) return state;
    in_context([&] {
      for (const Broadcast& each : waiting) enqueue(each);
    });
    waiting.clear();
    return state = clique.shares_a_gpu() ? ncclInvalidUsage : ncclSuccess;
  }

  ncclResult_t begin(std::vector<Broadcast> group) {
    std::unique_lock lock(mutex);
    if (state != ncclSuccess) misuse("a call on a communicator that is busy or has failed");
    waiting = std::move(group);
    state = ncclInProgress;
    polls_left = polls_in_progress;
    lock.unlock();
    return result();
  }

  ncclResult_t result() {
    if (!blocking) return ncclInProgress;
    while (poll() == ncclInProgress) usleep(50);
    return poll();
  }

  void enqueue(const Broadcast& broadcast) {
    using Turn = std::pair<ncclComm*, Step>;
    const auto run = [](void* argument) {
      const std::unique_ptr<Turn> turn(static_cast<Turn*>(argument));
      turn->first->clique.exchange(turn->second,
                                   {static_cast<std::byte*>(turn->first->staging), chunk_bytes});
    };
    const auto chunk = reinterpret_cast<CUdeviceptr>(staging);
    for (std::size_t at = 0; at < broadcast.bytes; at += chunk_bytes) {
      const Step step{waiting.size(), broadcast.bytes, std::min(chunk_bytes, broadcast.bytes - at),
                      broadcast.root};
      if (rank == step.root) require(cuMemcpyAsync(chunk, broadcast.from + at, step.bytes, broadcast.stream));
      require(cuLaunchHostFunc(broadcast.stream, run, new Turn(this, step)));
      require(cuMemcpyAsync(broadcast.to + at, chunk, step.bytes, broadcast.stream));
    }
  }

  CUcontext context = current_context();
  const int gpu = current_gpu();
  const int size;
  const int rank;
  const bool blocking;
  Clique clique;
  void* staging = nullptr;

  std::mutex mutex;
  ncclResult_t state = ncclInProgress;
  int polls_left = polls_in_progress;
  std::vector<Broadcast> waiting;
};

namespace {

std::mutex open_mutex;
auto& open_comms = *new std::map<ncclComm_t, std::unique_ptr<ncclComm>>;

[[gnu::destructor]] void check_for_leaks() {
  if (!open_comms.empty()) misuse("a communicator was never destroyed");
}

ncclComm& live(ncclComm_t comm) {
  const std::lock_guard lock(open_mutex);
  if (!open_comms.contains(comm)) misuse("a communicator that was destroyed or aborted");
  return *comm;
}

void forget(ncclComm_t comm) {
  std::unique_lock lock(open_mutex);
  const auto last_owner = open_comms.extract(comm);
  lock.unlock();
}

ncclResult_t make(ncclComm_t* comm, int size, const ncclUniqueId& id, int rank, bool blocking) {
  if (size > max_ranks || rank < 0 || rank >= size) return ncclInvalidArgument;
  Invitation invitation;
  std::memcpy(static_cast<void*>(&invitation), id.internal, sizeof invitation);
  auto made = std::make_unique<ncclComm>(invitation, size, rank, blocking);
  *comm = made.get();
  std::unique_lock lock(open_mutex);
  open_comms.emplace(*comm, std::move(made));
  lock.unlock();
  return (*comm)->result();
}

}  // namespace

/// How often this thread has called ncclBroadcast.
extern "C" [[gnu::visibility("default")]] long kvferry_double_broadcasts() { return broadcasts_of_thread; }

ncclResult_t ncclGetVersion(int* version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclInvalidUsage ? "invalid usage" : "invalid argument";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  const Invitation invitation = Invitation::make();
  *id = {};
  std::memcpy(id->internal, &invitation, sizeof invitation);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return make(comm, size, id, rank, true);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return make(comm, size, id, rank, config->blocking != 0);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  *size = live(comm).size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = live(comm).rank;
  return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* gpu) {
  *gpu = live(comm).gpu;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  *state = live(comm).poll();
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0 || open_group.empty()) return ncclSuccess;
  ncclComm& comm = live(open_group.front().comm);
  if (std::ranges::count(open_group, &comm, &Broadcast::comm) != std::ssize(open_group))
    misuse("a group over several communicators is not modelled");
  return comm.begin(std::exchange(open_group, {}));
}

ncclResult_t ncclBroadcast(const void* from, void* to, std::size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  if (type != ncclUint8) misuse("this data type is not modelled");
  if (root < 0 || root >= live(comm).size) return ncclInvalidArgument;
  ++broadcasts_of_thread;
  ncclGroupStart();
  open_group.push_back(
      {comm, reinterpret_cast<CUdeviceptr>(from), reinterpret_cast<CUdeviceptr>(to), count, root, stream});
  return ncclGroupEnd();
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) { return live(comm).begin({}); }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (live(comm).state == ncclInProgress) misuse("destroying a communicator that is busy");
  comm->clique.close();
  forget(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  live(comm).clique.abort();
  forget(comm);
  return ncclSuccess;
}
