#include "transport/verbs/lane.hpp"

#include <fmt/core.h>

#include <atomic>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "support/log.hpp"
#include "transport/verbs/marks.hpp"
#include "transport/verbs/poster.hpp"
#include "transport/verbs/queues.hpp"
#include "transport/verbs/rings.hpp"

namespace kvferry::verbs {
namespace {

constexpr int turns_in_a_slice = 16;

// Everything that the NIC may touch, or that holds such memory.
struct Connection {
  Connection(const Port& port, std::size_t port_index, const VerbsConfig& config, Counters& counters,
             Watcher* watcher)
      : queues(port, config, watcher), mailbox(queues), poster(queues, mailbox, port_index, counters) {}

  Queues queues;
  Mailbox mailbox;
  Poster poster;
  std::shared_ptr<Rings> rings;  // Null unless both ends pack.
};

// Lets go of the transfers, but for those that a surviving queue pair could still touch: they are kept for
// good.
void dispose(std::unique_ptr<Connection> connection) {
  if (!connection) return;
  if (connection->rings) connection->rings->stop();
  if (connection->queues.destroy_pairs()) {
    if (connection->rings) connection->rings->free();
    return;
  }
  log::warning("cannot destroy a queue pair on {}, so the memory of its transfers stays held",
               connection->queues.port().name());
  connection->poster.drop_unposted();
  static std::mutex mutex;
  static auto* const kept = new std::vector<std::unique_ptr<Connection>>;
  const std::lock_guard lock(mutex);
  kept->push_back(std::move(connection));
}

class VerbsLane final : public DirectLane, public Watcher {
 public:
  VerbsLane(const Port& port, std::size_t port_index, const VerbsConfig& config, Counters& counters)
      : port_(port),
        counters_(counters),
        connection_(std::make_unique<Connection>(port, port_index, config, counters, this)),
        local_(connection_->queues.local()) {}
  ~VerbsLane() override { dispose(std::move(connection_)); }

  [[nodiscard]] std::string address() const override { return encode(local_); }
  void connect(const std::string& peer_address) override;
  std::shared_ptr<Staging> staging(RingBudget& budget) override;
  bool probe() override { return connection_->queues.probe(); }
  void start(Reactor& reactor, std::shared_ptr<LaneHost> host) override;

  void submit(std::shared_ptr<Transfer> transfer) override;
  void close() override;
  Step drive(bool arm) override;

  void on_fault(ibv_event_type type) override;
  void on_port_event(int port, ibv_event_type type) override;
  void on_tick() override;

 private:
  enum class Stage : std::uint8_t { unstarted, open, draining, stopped, closed };

  void wake();
  void note_failure(Outcome cause);
  bool serve(bool arm);
  bool post();
  void handle(const ibv_wc& completion);
  bool report_ended();
  void start_drain();
  bool finish_drain(bool arm);

  const Port port_;
  Counters& counters_;

  // Under driver_.
  TryLock driver_;
  std::unique_ptr<Connection> connection_;
  MarkCollector marks_;
  std::vector<std::shared_ptr<Transfer>> taken_;  // Swapped with submitted_, so that neither allocates again.
  std::shared_ptr<LaneHost> host_;
  bool fenced_ = false;

  const Endpoint local_;
  Reactor* reactor_ = nullptr;
  std::atomic<Stage> stage_ = Stage::unstarted;
  std::atomic<int> drain_ticks_ = 0;

  // The flags change under the mutex, and are read without it so that an idle drive() takes none.
  std::mutex mutex_;
  std::vector<std::shared_ptr<Transfer>> submitted_;
  Outcome failure_;
  std::atomic<bool> has_submitted_ = false;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> closing_ = false;
};

void VerbsLane::connect(const std::string& peer_address) {
  auto& [queues, mailbox, poster, rings] = *connection_;
  queues.connect(decode_endpoint(peer_address));
  for (std::size_t queue = 0; queue < queues.count(); ++queue) {
    for (std::uint32_t slot = 0; slot < queues.depths().receive; ++slot) {
      queues.post_receive(queue, slot, mailbox.incoming(queue, slot));
    }
  }
  if (queues.has_staging()) rings = std::make_shared<Rings>(queues, counters_);
}

std::shared_ptr<Staging> VerbsLane::staging(RingBudget& budget) {
  if (connection_->rings) connection_->rings->draw_on(budget);
  return connection_->rings;
}

void VerbsLane::start(Reactor& reactor, std::shared_ptr<LaneHost> host) {
  reactor.watch(*this, connection_->queues.descriptor());
  reactor_ = &reactor;
  host_ = std::move(host);
  stage_ = Stage::open;
  wake();
}

void VerbsLane::wake() {
  const Stage stage = stage_;
  if (stage != Stage::unstarted && stage != Stage::closed) reactor_->wake(*this);
}

void VerbsLane::submit(std::shared_ptr<Transfer> transfer) {
  {
    const std::lock_guard lock(mutex_);
    if (closing_ || stage_ > Stage::open) return;
    submitted_.push_back(std::move(transfer));
    has_submitted_ = true;
  }
  if (const std::unique_lock driving(driver_, std::try_to_lock); driving && stage_ == Stage::open) post();
  wake();
}

void VerbsLane::close() {
  if (!closing_.exchange(true)) wake();
}

void VerbsLane::note_failure(Outcome cause) {
  const std::lock_guard lock(mutex_);
  if (failed_) return;  // Later errors only echo the first.
  failure_ = std::move(cause);
  failed_ = true;
}

Step VerbsLane::drive(bool arm) {
  const std::unique_lock driving(driver_, std::try_to_lock);
  if (!driving) return Step::contended;
  if (stage_ == Stage::unstarted) return Step::idle;
  if (take_signal() && connection_) connection_->queues.clear_descriptor();

  bool worked = false;
  if (stage_ == Stage::open) {
    worked = serve(arm);
    if (failed_ || closing_) {
      start_drain();
      worked = true;
    }
  }
  if (stage_ == Stage::draining && finish_drain(arm)) worked = true;
  if (stage_ == Stage::stopped && closing_) {
    stage_ = Stage::closed;
    std::exchange(host_, nullptr)->on_closed(fenced_);
    worked = true;
  }
  return worked ? Step::worked : Step::idle;
}

bool VerbsLane::serve(bool arm) try {
  if (failed_ || closing_) return false;
  if (arm) connection_->queues.arm();
  const auto completions = connection_->queues.poll();
  if (!completions.empty()) counters_.completions.add(completions.size());
  for (const ibv_wc& completion : completions) handle(completion);
  const bool posted = post();
  if (failed_) return true;
  if (!posted) connection_->poster.sweep_revoked();
  return report_ended() || posted || !completions.empty();
} catch (const Error& error) {
  note_failure(error.outcome());
  return true;
}

// Calls no host and lets go of nothing, so that submit() can use it.
bool VerbsLane::post() try {
  if (failed_ || closing_) return false;
  if (has_submitted_) {
    {
      const std::lock_guard lock(mutex_);
      taken_.swap(submitted_);
      has_submitted_ = false;
    }
    for (auto& transfer : taken_) connection_->poster.add(std::move(transfer));
    taken_.clear();
  }
  return connection_->poster.post(turns_in_a_slice);
} catch (const Error& error) {
  note_failure(error.outcome());
  return true;
}

void VerbsLane::handle(const ibv_wc& completion) {
  auto& [queues, mailbox, poster, rings] = *connection_;
  queues.check(completion);
  const WorkId id = id_of(completion);
  if (id.queue == queues.staging()) {
    rings->on_completed(completion);
  } else if (id.kind == WorkId::Kind::chain) {
    poster.on_completed(id.queue);
    report_ended();
  } else if (id.kind == WorkId::Kind::receive) {
    std::optional<Arrival> arrival = marks_.add(mailbox.read(id.queue, id.slot, completion.byte_len));
    if (arrival) host_->on_arrival(std::move(*arrival));
    queues.post_receive(id.queue, id.slot, mailbox.incoming(id.queue, id.slot));
  }
}

bool VerbsLane::report_ended() {
  bool reported = false;
  while (const std::shared_ptr<Transfer> transfer = connection_->poster.take_ended()) {
    if (transfer->local().revoked()) {
      host_->on_ended(transfer->id, Access::revoked_outcome());
    } else if (transfer->spec.direction == Direction::read || !transfer->spec.mark.matters()) {
      host_->on_ended(transfer->id, {});
    }
    reported = true;
  }
  return reported;
}

// A broken lane drains without waiting for close(), since its other queue pairs are still moving bytes.
void VerbsLane::start_drain() {
  if (connection_->rings) connection_->rings->stop();
  connection_->queues.start_drain();
  if (failed_) host_->on_failure(failure_);
  std::vector<std::shared_ptr<Transfer>> unstarted;  // Outlives the lock.
  const std::lock_guard lock(mutex_);
  stage_ = Stage::draining;
  unstarted.swap(submitted_);
}

bool VerbsLane::finish_drain(bool arm) {
  const Queues::Drain drain = connection_->queues.drain(arm);
  if (drain == Queues::Drain::under_way && drain_ticks_ < max_drain_ticks) return false;
  fenced_ = drain == Queues::Drain::done;
  if (!fenced_) log::warning("the queue pairs to a peer on {} did not drain", port_.name());
  reactor_->unwatch(connection_->queues.descriptor());
  dispose(std::move(connection_));
  stage_ = Stage::stopped;
  return true;
}

void VerbsLane::on_fault(ibv_event_type type) {
  note_failure({Status::peer_lost, fmt::format("RDMA on {} failed: {}", port_.name(),
                                               port_.device->api().event_type_str(type))});
  wake();
}

void VerbsLane::on_port_event(int port, ibv_event_type type) {
  if (port != port_.number) return;
  // Any address that comes or goes on the interface raises this one.
  if (type == IBV_EVENT_GID_CHANGE && gid_at(port_, local_.gid_index) == local_.gid) return;
  on_fault(type);
}

void VerbsLane::on_tick() {
  if (stage_ == Stage::draining && ++drain_ticks_ >= max_drain_ticks) wake();
}

}  // namespace

std::shared_ptr<DirectLane> make_lane(const Port& port, std::size_t port_index, const VerbsConfig& config,
                                      Counters& counters) {
  auto lane = std::make_shared<VerbsLane>(port, port_index, config, counters);
  port.device->add_watcher(lane);
  return lane;
}

}  // namespace kvferry::verbs
