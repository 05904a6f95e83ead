// Fan-out among the ranks of a node. Threads: one at a time for each Group; any for a GroupCompletion.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/embedding.hpp"
#include "kvferry/export.hpp"
#include "kvferry/kv.hpp"
#include "kvferry/vmm.hpp"

namespace kvferry {

/// A framework's own. Both must outlive the group, which never destroys or aborts them.
struct BorrowedNccl {
  void* communicator = nullptr;  ///< An ncclComm_t, of the NCCL that this process has already loaded.
  void* stream = nullptr;        ///< A cudaStream_t of the communicator's GPU.
};

struct NcclConfig {
  int device = 0;                          ///< A CUDA ordinal.
  std::optional<BorrowedNccl> borrowed{};  ///< Unset makes a communicator and a stream for the group.
  /// One grouped NCCL call moves up to this much, packed on the GPU. The same on every rank.
  std::uint64_t buffer_bytes = std::uint64_t{64} << 20;
};

struct GroupConfig {
  static constexpr std::uint32_t max_size = 256;

  std::string bootstrap{};  ///< The base URL of the server at which the ranks meet.
  std::string name{};       ///< Tells apart the groups that are forming at that server.
  std::uint32_t size = 1;
  std::uint32_t rank = 0;
  std::optional<NcclConfig> nccl{};  ///< Unset moves the bytes over the engine's own links.
  std::chrono::milliseconds forming_timeout = std::chrono::seconds(300);
  /// For each collective call, from when this rank makes it.
  std::chrono::milliseconds timeout = std::chrono::seconds(60);
};

/// A block is a page of the cache, with its K and V, and of the extra parts that follow the cache.
struct Broadcast {
  std::uint32_t root = 0;
  std::string source{};  ///< Only the root needs this cache, and only it reads these blocks.
  std::vector<std::uint32_t> source_blocks{};
  std::string destination{};  ///< The other ranks write these blocks, which may differ from rank to rank.
  std::vector<std::uint32_t> destination_blocks{};
  std::optional<LayerRange> layers{};  ///< Unset is all of them.
  std::uint64_t tag = 0;  ///< Such as a request's id. Ranks that give different ones are refused.
};

/// Where all rows of a landed item go on this rank.
struct WholeItem {
  LandedItem item{};
  LocalRegion matrix{};
  std::uint64_t offset = 0;
  LocalRegion deepstack{};  ///< Only for an item with deepstack levels.
  std::uint64_t deepstack_offset = 0;
};

/// A fan-out under way. Those that are open at the same time may run in any order.
class KVFERRY_API GroupCompletion {
 public:
  class State;
  explicit GroupCompletion(std::shared_ptr<State> state) : state_(std::move(state)) {}

  /// `landed` means that this rank's part is done, on the GPU too.
  [[nodiscard]] std::optional<Outcome> poll() const;
  [[nodiscard]] Outcome wait() const;
  /// Nothing after `timeout`; the fan-out carries on.
  [[nodiscard]] std::optional<Outcome> wait(std::chrono::milliseconds timeout) const;
  /// True until there is an outcome. After a failure on a borrowed stream, true until that stream has run.
  [[nodiscard]] bool memory_held() const;

 private:
  std::shared_ptr<State> state_;
};

struct Agreement {
  /// The requests that every rank has staged, in rank 0's order, reduced by MIN. Ready for settle().
  Poll poll{};
  std::vector<std::optional<std::uint32_t>>
      failed_ranks{};  ///< For each: the lowest rank that polled it as failed.
};

struct SharedGpuMemory {
  HandleKind kind = HandleKind::fabric;
  std::vector<GpuMemory> by_rank{};  ///< This rank's entry is its own range, and does not keep that alive.
};

/// Every rank makes the same collective calls in the same order. A call that is wrong on one rank throws
/// Error there and fails on the others, and one on which they differ ends as `mismatch`; no byte moves, and
/// the group carries on. After a lost rank or a timeout, every later call fails alike: form a new group.
class KVFERRY_API Group {
 public:
  /// Returns once all ranks have met. Throws Error.
  Group(Engine& engine, const GroupConfig& config);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  /// Waits for the fan-outs that are open, each until its deadline at most.
  ~Group();

  [[nodiscard]] std::uint32_t rank() const;
  [[nodiscard]] std::uint32_t size() const;

  /// Names a cache, such as a device tier or a host tier, in place of any of that name. Throws Error.
  void register_cache(const std::string& name, KvLayout layout);
  /// `request` with only this rank's share of its cache's pages: stage that, and replicate() once it has
  /// landed. Throws Error unless the request has pages and every rank holds the whole cache, as with MLA.
  [[nodiscard]] KvRequest share_of(const std::string& cache, KvRequest request) const;

  // The rest is collective. With NCCL, the first three return once every rank has called and the work is on
  // the stream; with pageable host memory, once that has been read or written.

  [[nodiscard]] GroupCompletion broadcast(const Broadcast& broadcast);
  /// Gives every rank all rows of the items, from the slots that a receiver with `config` handed out.
  [[nodiscard]] GroupCompletion reassemble(const EmbeddingReceiverConfig& config,
                                           std::span<const WholeItem> items);
  /// Gives every rank the others' shares. `request` is the whole one that share_of() was given.
  [[nodiscard]] GroupCompletion replicate(const std::string& cache, const KvRequest& request,
                                          std::optional<LayerRange> layers = {});

  /// Takes the place of a collective call that this rank cannot make, so that it fails on the others too.
  void refuse(const Outcome& reason);

  // These block until every rank has called, and throw Error if one does not.

  /// For callers that have no all-reduce.
  [[nodiscard]] Agreement agree(const Poll& mine);
  /// Polls, agrees and settles. A failed request has the same outcome on all ranks, which names the rank
  /// where the failure began, unless that was the sender.
  [[nodiscard]] Settled settle(EmbeddingReceiver& receiver);
  [[nodiscard]] KvSettled settle(KvReceiver& receiver);
  /// Maps every other rank's range for the GPU of `mine`, by the furthest-reaching kind of handle that works
  /// on all ranks. A failure on one fails all, and leaves nothing mapped or open.
  [[nodiscard]] SharedGpuMemory share_gpu_memory(std::span<std::byte> mine);

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace kvferry
