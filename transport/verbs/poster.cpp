#include "transport/verbs/poster.hpp"

#include <algorithm>
#include <utility>

namespace kvferry::verbs {
namespace {

// A chain ends once it has this much, and no request is longer, so large runs spread over the queue pairs.
constexpr std::uint64_t stripe_bytes = std::uint64_t{512} << 10;
// All that a new transfer or a stop can find ahead of it. It lasts 170 µs at 400 Gb/s, longer than a wake-up.
constexpr std::uint64_t max_bytes_under_way = std::uint64_t{8} << 20;

}  // namespace

Poster::Poster(Queues& queues, Mailbox& mailbox, std::size_t port, Counters& counters)
    : queues_(queues), mailbox_(mailbox), port_(port), counters_(counters) {
  const std::size_t depth = queues.depths().send;
  for (std::size_t queue = 0; queue < queues.count(); ++queue) {
    send_queues_.push_back({boost::circular_buffer<PostedChain>(depth), depth, mailbox.outgoing_slots()});
  }
}

void Poster::add(std::shared_ptr<Transfer> transfer) {
  const PairCursor cursor(transfer->local().cursor(), Cursor(*transfer->spec.remote, transfer->remote_bases));
  waiting_.push_back({std::move(transfer), cursor});
}

bool Poster::post(int turns) {
  int taken = 0;
  while (taken < turns && !waiting_.empty() && take_turn(waiting_.begin())) ++taken;
  return taken > 0;
}

// A job that cannot go on keeps its place at the front, or others would take each entry that it waits for.
bool Poster::take_turn(Jobs::iterator job) {
  const bool has_data = !job->cursor.done();
  if (has_data ? !choose_queue() : !marks_fit(*job)) return false;
  const auto entered = job->transfer->local().enter();
  if (!entered) {
    stop_waiting(job);
    return true;
  }

  const std::uint64_t bytes = has_data ? fill_chain(*job) : 0;
  const TransferSpec& spec = job->transfer->spec;
  const bool marked = spec.direction == Direction::write && spec.mark.matters();
  if (job->cursor.done() && marked && marks_fit(*job)) {
    post_marks(job, bytes);
    stop_waiting(job);
    return true;
  }
  post_chain(current_, job, bytes, false);
  if (!job->cursor.done()) {
    waiting_.splice(waiting_.end(), waiting_, job);
  } else if (!marked) {
    stop_waiting(job);
  }
  return true;
}

// Waits for room for half a chain, so that a busy queue is not topped up with a doorbell for each entry.
bool Poster::choose_queue() {
  if (bytes_under_way_ >= max_bytes_under_way) return false;
  const std::size_t enough = std::min<std::size_t>(Chain::capacity / 2, queues_.depths().send);
  for (std::size_t tried = 0; tried < queues_.count(); ++tried) {
    if (++current_ >= queues_.count()) current_ = 0;
    if (send_queues_[current_].free_entries >= enough) return true;
  }
  return false;
}

std::uint64_t Poster::fill_chain(Job& job) {
  Transfer& transfer = *job.transfer;
  const Access& access = transfer.local();
  const ibv_wr_opcode opcode =
      transfer.spec.direction == Direction::write ? IBV_WR_RDMA_WRITE : IBV_WR_RDMA_READ;
  const std::uint64_t longest = std::min<std::uint64_t>(stripe_bytes, queues_.max_message());
  // One entry is left for a mark.
  std::size_t room = std::min(Chain::capacity, send_queues_[current_].free_entries) - 1;
  std::uint64_t bytes = 0;
  for (; room > 0 && bytes < stripe_bytes && !job.cursor.done(); --room) {
    const auto [local, remote] = job.cursor.next(longest);
    const std::uint32_t key = access.region(local.field).keys->local[port_];
    chain_.add(opcode, {local.address, static_cast<std::uint32_t>(local.length), key}, remote.address,
               transfer.remote_keys[remote.field]);
    bytes += local.length;
  }
  job.bytes_by_queue[current_] += bytes;
  return bytes;
}

bool Poster::marks_fit(const Job& job) const {
  for (std::size_t queue = 0; queue < queues_.count(); ++queue) {
    const SendQueue& send = send_queues_[queue];
    if (job.bytes_by_queue[queue] > 0 && (send.free_entries == 0 || send.free_marks == 0)) return false;
  }
  return true;
}

// All of a write's marks go in one turn, so one that is stopped leaves the target none to hold on to. The
// current queue comes first, because its mark joins whatever data the chain holds.
void Poster::post_marks(Jobs::iterator job, std::uint64_t chained_bytes) {
  Transfer& transfer = *job->transfer;
  const Mark& mark = transfer.spec.mark;
  std::string_view note = mark.note;
  for (std::size_t step = 0; step < queues_.count(); ++step) {
    const std::size_t queue = (current_ + step) % queues_.count();
    if (job->bytes_by_queue[queue] == 0) continue;
    const MarkHeader header{.transfer = transfer.id,
                            .window = mark.window,
                            .bytes = job->bytes_by_queue[queue],
                            .total = transfer.local().bytes(),
                            .chunk = mark.chunk,
                            .last = mark.last};
    const std::size_t slot = send_queues_[queue].marks_sent++ % mailbox_.outgoing_slots();
    chain_.add(IBV_WR_SEND, mailbox_.write(queue, slot, header, std::exchange(note, {})));
    post_chain(queue, job, std::exchange(chained_bytes, 0), true);
  }
}

// The books are written first, because a post that fails may have started a part of the chain.
void Poster::post_chain(std::size_t queue, Jobs::iterator job, std::uint64_t bytes, bool has_mark) {
  SendQueue& send = send_queues_[queue];
  const std::size_t entries = chain_.size();
  send.chains.push_back({job, entries, bytes, has_mark});
  send.free_entries -= entries;
  if (has_mark) --send.free_marks;
  bytes_under_way_ += bytes;
  ++job->chains;
  counters_.work_requests.add(entries);
  counters_.doorbells.add();
  queues_.post(queue, chain_);
}

void Poster::stop_waiting(Jobs::iterator job) {
  job->waiting = false;
  Jobs& next = job->chains > 0 ? posted_ : ended_;
  next.splice(next.end(), waiting_, job);
}

void Poster::sweep_revoked() {
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    const auto job = next++;
    if (job->transfer->local().revoked()) stop_waiting(job);
  }
}

void Poster::on_completed(std::size_t queue) {
  SendQueue& send = send_queues_[queue];
  const PostedChain chain = send.chains.front();
  send.chains.pop_front();
  send.free_entries += chain.entries;
  if (chain.has_mark) ++send.free_marks;
  bytes_under_way_ -= chain.bytes;
  if (--chain.job->chains == 0 && !chain.job->waiting) ended_.splice(ended_.end(), posted_, chain.job);
}

std::shared_ptr<Transfer> Poster::take_ended() {
  if (ended_.empty()) return nullptr;
  std::shared_ptr<Transfer> transfer = std::move(ended_.front().transfer);
  ended_.pop_front();
  return transfer;
}

void Poster::drop_unposted() {
  ended_.clear();
  waiting_.remove_if([](const Job& job) { return job.chains == 0; });
}

}  // namespace kvferry::verbs
