// Runs the suite on GPUs, real or doubles: over the links, and by NCCL with the communicator owned and
// borrowed.
#include <nccl.h>

#include <cstring>

#include "engine/fanout/node.hpp"
#include "support/library.hpp"
#include "transport/cuda/driver.hpp"
#include "transport/cuda/nccl.hpp"

#define NCCL_FUNCTION(name) reinterpret_cast<decltype(&(name))>(Library(cuda::nccl_library).find(#name))

namespace kvferry::test {
namespace {

class NcclFramework final : public Framework {
 public:
  explicit NcclFramework(Rank& rank) : stream_(cuda::open_gpu(rank.config.nccl->device)) {
    const cuda::CurrentContext current(stream_.gpu());
    ncclUniqueId id{};
    if (rank.number == 0) {
      expect(NCCL_FUNCTION(ncclGetUniqueId)(&id) == ncclSuccess);
      std::memcpy(rank.board.note.data(), &id, sizeof id);
    }
    rank.meet();
    std::memcpy(&id, rank.board.note.data(), sizeof id);
    expect(NCCL_FUNCTION(ncclCommInitRank)(&communicator_, static_cast<int>(rank.node.size), id,
                                           static_cast<int>(rank.number)) == ncclSuccess);
    rank.config.nccl->borrowed = {communicator_, stream_.handle()};
  }
  NcclFramework(const NcclFramework&) = delete;
  NcclFramework& operator=(const NcclFramework&) = delete;
  ~NcclFramework() override { NcclFramework::abort(); }

  // The doubles end the process if the group has destroyed either.
  void abort() override {
    if (communicator_ != nullptr) NCCL_FUNCTION(ncclCommAbort)(std::exchange(communicator_, nullptr));
  }

 private:
  cuda::Stream stream_;
  ncclComm_t communicator_ = nullptr;
};

}  // namespace

std::vector<Node> nodes() {
  static const int gpus = status_of_child(gpu_count);
  REQUIRE(gpus > 0);
  if (gpus == 1) WARN("skipped with a thread a rank: NCCL refuses two ranks of one process on one GPU");
  std::vector<Node> all{{.on_gpus = true}};
  for (const BackEnd back_end : {BackEnd::owned_nccl, BackEnd::borrowed_nccl}) {
    all.push_back({back_end, Ranks::processes});
    if (gpus > 1) all.push_back({.back_end = back_end, .ranks = Ranks::threads, .size = 2});
  }
  return all;
}

void equip(Rank& rank) {
  if (!rank.node.nccl() && !rank.node.on_gpus) return;
  const int gpus = gpu_count();
  rank.gpu = static_cast<int>(rank.number) % gpus;
  if (!rank.node.nccl()) return;
  if (std::cmp_greater(rank.node.size,
                       gpus)) {  // Ranks may share a GPU only if they pose as different hosts.
    setenv("NCCL_HOSTID", std::to_string(rank.number).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
  }
  rank.config.nccl = {.device = *rank.gpu};
  if (rank.node.back_end == BackEnd::borrowed_nccl) rank.framework = std::make_unique<NcclFramework>(rank);
}

}  // namespace kvferry::test
