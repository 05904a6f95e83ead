// The queue pairs to one peer, from their making to their drain. It knows nothing of transfers.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kvferry/outcome.hpp"
#include "transport/verbs/endpoint.hpp"

namespace kvferry::verbs {

/// A work request's id, which is all that a failed completion says about it.
struct WorkId {
  enum class Kind : std::uint16_t { chain, receive, probe, drain, slot, credit };

  Kind kind = Kind::chain;
  std::uint16_t queue = 0;
  std::uint32_t slot = 0;
};

WorkId id_of(const ibv_wc& completion);

/// Work requests that are linked once and filled many times. They cost one doorbell and one completion.
class Chain {
 public:
  static constexpr std::size_t capacity = 32;

  Chain();
  Chain(const Chain&) = delete;
  Chain& operator=(const Chain&) = delete;

  void add(ibv_wr_opcode opcode, const ibv_sge& local, std::uint64_t remote = 0,
           std::uint32_t remote_key = 0) {
    ibv_send_wr& request = requests_[size_];
    request.opcode = opcode;
    request.wr.rdma.remote_addr = remote;
    request.wr.rdma.rkey = remote_key;
    pieces_[size_++] = local;
  }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  friend class Queues;

  std::array<ibv_send_wr, capacity + 1> requests_{};  // The spare gives the last one something to point at.
  std::array<ibv_sge, capacity> pieces_{};
  std::size_t size_ = 0;
};

/// One thread at a time may use it, but until the drain another may post on the staging queue pair. Whatever
/// can fail throws Error, after which only a drain makes sense.
class Queues {
 public:
  /// Entries of each queue pair.
  struct Depths {
    std::uint32_t send = 0;
    std::uint32_t receive = 0;
  };
  enum class Drain : std::uint8_t { under_way, done, failed };

  /// Send entries of the staging queue pair, and as many receives.
  static constexpr std::uint32_t staging_depth = 24;

  /// `watcher` hears of these queues' faults.
  Queues(Port port, VerbsConfig config, Watcher* watcher);

  [[nodiscard]] const Port& port() const { return port_; }
  [[nodiscard]] const Endpoint& local() const { return local_; }
  /// After connect(), the smaller of the two ends' numbers. The staging queue pair is not counted.
  [[nodiscard]] std::size_t count() const { return local_.queue_pairs.size(); }
  /// After connect(), whether both ends have a staging queue pair, and its index.
  [[nodiscard]] bool has_staging() const { return local_.staging.has_value(); }
  [[nodiscard]] std::size_t staging() const { return count(); }
  /// Without the send entry that is kept for the drain.
  [[nodiscard]] Depths depths() const { return depths_; }
  [[nodiscard]] std::uint32_t max_message() const { return max_message_; }
  /// Becomes readable at the first completion after arm().
  [[nodiscard]] int descriptor() const { return channel_->fd; }

  void connect(const Endpoint& peer);
  /// True once an empty write has crossed every queue pair.
  bool probe();

  /// Posts and empties `chain`. The caller counts the free entries. If this throws, a part may be live.
  void post(std::size_t queue, Chain& chain);
  /// A write with an immediate, on the staging queue pair. The caller counts the free entries.
  void post_staged(WorkId::Kind kind, ibv_sge local, std::uint64_t remote, std::uint32_t remote_key,
                   std::uint32_t immediate);
  /// An immediate needs no buffer.
  void post_receive(std::size_t queue, std::uint32_t slot, ibv_sge buffer);
  /// Some completions, valid until the next call.
  std::span<const ibv_wc> poll();
  /// Throws what a failed completion means.
  void check(const ibv_wc& completion) const;
  void arm();
  void clear_descriptor();

  /// Stops every queue pair, in both directions. Neither this nor drain() throws.
  void start_drain();
  /// Discards completions. `done` says that the NIC has finished with everything posted or received.
  Drain drain(bool arm_first);
  /// False if a queue pair survives, and so may still touch memory.
  [[nodiscard]] bool destroy_pairs();

 private:
  Endpoint::QueuePair add_pair(Watcher* watcher, Depths depths);
  void check_posted(int error) const;
  void modify(ibv_qp& pair, ibv_qp_attr& attributes, int mask, const char* what) const;
  void post_empty_write(std::size_t queue, WorkId::Kind kind);
  std::span<const ibv_wc> poll_device();
  [[nodiscard]] const Api& api() const { return port_.device->api(); }

  const Port port_;
  const VerbsConfig config_;
  Endpoint local_;
  const Depths depths_;
  std::uint32_t max_message_;

  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> completions_;
  std::vector<Owned<ibv_qp>> pairs_;

  std::array<ibv_wc, 32> polled_{};
  std::vector<ibv_wc> early_;  // Receives that probe() came across, from a peer that started first.
  bool probing_ = false;
  std::size_t probed_ = 0;
  std::size_t drained_ = 0;
  bool drain_failed_ = false;
};

}  // namespace kvferry::verbs
