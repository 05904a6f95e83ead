// Turns transfers into chains of work requests, and knows when the NIC has finished with each.
#pragma once

#include <array>
#include <boost/circular_buffer.hpp>
#include <cstddef>
#include <cstdint>
#include <list>
#include <memory>
#include <vector>

#include "support/counters.hpp"
#include "transport/transfer.hpp"
#include "transport/verbs/marks.hpp"
#include "transport/verbs/queues.hpp"

namespace kvferry::verbs {

/// One thread at a time may use it. It lets go of a transfer only in take_ended(), drop_unposted() and its
/// destructor.
class Poster {
 public:
  /// `port` is the index of the local keys.
  Poster(Queues& queues, Mailbox& mailbox, std::size_t port, Counters& counters);

  void add(std::shared_ptr<Transfer> transfer);
  /// Gives the transfers turns of one chain, at most `turns` in all. False if none could use one. Throws
  /// Error.
  bool post(int turns);
  /// Finds revoked transfers whose turn is not coming, because the queues are full.
  void sweep_revoked();
  /// The oldest chain on `queue` has succeeded.
  void on_completed(std::size_t queue);
  /// A transfer with nothing left to post and nothing under way, or null.
  std::shared_ptr<Transfer> take_ended();
  /// Keeps only the transfers that have work with the NIC. Nothing more may be called afterwards.
  void drop_unposted();

 private:
  struct Job {
    std::shared_ptr<Transfer> transfer;
    PairCursor cursor;
    std::array<std::uint64_t, max_queue_pairs> bytes_by_queue{};
    std::size_t chains = 0;  // Under way.
    bool waiting = true;
  };
  using Jobs = std::list<Job>;

  struct PostedChain {
    Jobs::iterator job;
    std::size_t entries = 0;
    std::uint64_t bytes = 0;
    bool has_mark = false;
  };
  struct SendQueue {
    boost::circular_buffer<PostedChain> chains;
    std::size_t free_entries;
    std::size_t free_marks;
    std::size_t marks_sent = 0;
  };

  bool take_turn(Jobs::iterator job);
  bool choose_queue();
  std::uint64_t fill_chain(Job& job);
  [[nodiscard]] bool marks_fit(const Job& job) const;
  void post_marks(Jobs::iterator job, std::uint64_t chained_bytes);
  void post_chain(std::size_t queue, Jobs::iterator job, std::uint64_t bytes, bool has_mark);
  void stop_waiting(Jobs::iterator job);

  Queues& queues_;
  Mailbox& mailbox_;
  const std::size_t port_;
  Counters& counters_;

  Jobs waiting_;  // For a turn.
  Jobs posted_;
  Jobs ended_;
  std::vector<SendQueue> send_queues_;
  std::size_t current_ = 0;  // The queue that chain_ is filled for.
  std::uint64_t bytes_under_way_ = 0;
  Chain chain_;
};

}  // namespace kvferry::verbs
