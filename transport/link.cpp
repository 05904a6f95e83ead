#include "transport/link.hpp"

#include <fmt/core.h>

#include "support/log.hpp"
#include "transport/cuda/borrower.hpp"
#include "transport/cuda/lender.hpp"

namespace kvferry {
namespace {

using namespace std::chrono_literals;
using namespace link_messages;

// Up to here a write shares the message lane, and so overtakes large ones.
constexpr std::uint64_t small_write_bytes = 16 << 10;
constexpr long rest_after_ticks = 2s / Reactor::tick_period;
// A peer that closes drops both connections, and its last messages may be slower than the other's end.
constexpr long last_words_ticks = 500ms / Reactor::tick_period;

const Pieces no_pieces;

}  // namespace

void Link::open(Connection connection) {
  const auto make_lane = [&](std::unique_ptr<Pipe> pipe, StreamLane::Broken on_broken) {
    return std::make_shared<StreamLane>(std::move(pipe), context_.reactor, context_.registry, id_,
                                        shared_from_this(), std::move(on_broken));
  };
  std::unique_lock lock(mutex_);
  if (state_ != State::connecting) return;
  messages_ = make_lane(std::move(connection.messages), [this](const Outcome& cause) { close(cause); });
  const bool packs = connection.direct && connection.staging;
  if (packs) {
    connection.bulk = connection.staging->make_pipe([this] {
      bool hung_up = true;
      messages_->with_pipe([&](Pipe& pipe) { hung_up = pipe.hung_up(); });
      return hung_up;
    });
  }
  if (connection.bulk) {
    bulk_ =
        make_lane(std::move(connection.bulk), [this](Outcome cause) { on_bulk_broken(std::move(cause)); });
  }
  if (packs) {
    packer_.emplace(std::move(connection.staging), *bulk_, std::bind_front(&Link::tell, this),
                    std::bind_front(&Link::on_no_ring, this));
  }
  pack_threshold_ = connection.pack_threshold;
  peer_port_ = connection.peer_port;
  open_gpu_peering(connection);
  lanes_open_ = bulk_ ? 2 : 1;
  Outcome failure;
  try {  // Under the lock, so that close() finds every lane started. None calls back from here.
    if (connection.direct) {
      connection.direct->start(context_.reactor, shared_from_this());
      direct_ = std::move(connection.direct);
      ++lanes_open_;
    }
    transport_ = gpu_policy_ == GpuPolicy::required ? Transport::cuda : connection.transport;
    state_ = State::open;
    messages_->start();
    if (bulk_) bulk_->start();
  } catch (const Error& error) {
    state_ = State::open;
    failure = error.outcome();
  }
  const auto waiting = std::exchange(awaiting_open_, {});
  lock.unlock();

  if (!failure.landed()) close(failure);
  log::info("link with {} uses {}", peer_, to_string(transport()));
  for (const auto& callback : waiting) callback(failure);
}

void Link::when_open(std::function<void(const Outcome&)> callback) {
  std::unique_lock lock(mutex_);
  if (state_ == State::connecting) return awaiting_open_.push_back(std::move(callback));
  const Outcome cause = cause_;
  lock.unlock();
  callback(cause);
}

void Link::close(const Outcome& cause) {
  std::unique_lock lock(mutex_);
  if (closing()) return;
  const bool was_open = state_ == State::open;
  cause_ = {cause.status, fmt::format("{} (peer {})", cause.reason, peer_)};
  state_ = State::closing;
  const auto waiting = std::exchange(awaiting_open_, {});
  const auto queries = std::exchange(awaiting_description_, {});
  // On an open link they stay in the table until the lanes are gone, so that a call does not return while
  // its link could still deliver.
  const auto transfers = was_open ? transfers_ : std::exchange(transfers_, {});
  lock.unlock();

  log::at(transfers.empty() ? log::Level::debug : log::Level::info, "link closed: {}", to_string(cause_));
  bool one_sided = false;
  for (const auto& [id, transfer] : transfers) {
    transfer->outcome = cause_;
    transfer->local().revoke();
    one_sided = one_sided || transfer->spec.mark.window == no_window;
  }
  for (const auto& lane : {messages_, bulk_}) {
    if (lane && one_sided) lane->with_pipe([](Pipe& pipe) { pipe.drop_on_close(); });
  }
  for (const auto& lane : std::initializer_list<std::shared_ptr<Lane>>{bulk_, direct_}) {
    if (lane) lane->close();
  }
  if (lender_) lender_->close();
  if (--message_lane_holds_ == 0 && messages_) messages_->close();
  for (const auto& callback : waiting) callback(cause_);
  for (const auto& [id, callback] : queries) callback(cause_, {});
  if (!was_open) closed_.set();
}

void Link::on_closed(bool fenced) {
  std::unique_lock lock(mutex_);
  fenced_ = fenced_ && fenced;
  if (--lanes_open_ > 0) return;
  auto transfers = std::exchange(transfers_, {});
  lock.unlock();
  flush_gpu_writes();
  if (borrower_) borrower_->close();
  transfers.clear();
  context_.user.on_closed(*this, cause_, fenced_);
  closed_.set();
}

void Link::on_bulk_broken(Outcome cause) {
  if (cause.status != Status::peer_lost) return close(cause);
  const std::lock_guard lock(mutex_);
  bulk_failure_ = std::move(cause);
}

void Link::submit(TransferSpec spec) { route(admit(std::move(spec))); }

std::shared_ptr<Transfer> Link::admit(TransferSpec spec) {
  // A GPU sees a NIC's writes only once their target has flushed them, so that has to answer.
  if (spec.direction == Direction::write && !spec.mark.matters() &&
      whereabouts_of(*spec.remote).place != host_place) {
    spec.mark.last = false;
  }
  std::shared_ptr<Transfer> transfer;
  try {
    transfer = std::make_shared<Transfer>(context_.registry, spec);
  } catch (const Error& error) {
    spec.done(error.outcome());
    return nullptr;
  }
  std::unique_lock lock(mutex_);
  if (closing() || transfers_.size() >= max_open_transfers) {
    transfer->outcome =
        closing() ? cause_
                  : Outcome{Status::too_large,
                            fmt::format("{} transfers are already open to {}", max_open_transfers, peer_)};
    return nullptr;
  }
  const TransferId id = transfer->id = ++last_transfer_;
  transfers_.emplace(id, transfer);
  if (state_ == State::connecting) {
    awaiting_open_.emplace_back([this, id](const Outcome&) { route(find(id)); });
    return nullptr;
  }
  return transfer;
}

void Link::route(std::shared_ptr<Transfer> transfer) {
  if (!transfer) return;
  const TransferSpec& spec = transfer->spec;
  const Whereabouts there = spec.answers != 0 ? spec.reader : whereabouts_of(*spec.remote);
  if (there.place != host_place || transfer->local().on_device())
    return route_gpu(std::move(transfer), there);
  route_on(std::move(transfer));
}

void Link::route_on(std::shared_ptr<Transfer> transfer) {
  if (direct_ && transfer->local().bytes() > 0 && (transfer->spec.answers == 0 || packer_)) {
    const Route chosen = route_for(*transfer);
    return take(chosen, std::move(transfer));
  }
  route_by_pipe(std::move(transfer));
}

void Link::route_by_pipe(std::shared_ptr<Transfer> transfer) {
  const TransferSpec& spec = transfer->spec;
  if (spec.direction == Direction::read)
    return tell(Read{transfer->id, *spec.remote, whereabouts_of(*spec.local)});
  bool bulk = false;
  // Messages must not wait behind a busy GPU.
  if (bulk_ && !direct_ && (transfer->local().bytes() > small_write_bytes || transfer->path != Path::any)) {
    ticks_since_bulk_use_ = 0;
    bulk_->with_pipe([&](Pipe& pipe) { bulk = pipe.reserve(); });
  }
  (bulk ? bulk_ : messages_)->submit(std::move(transfer));
}

std::shared_ptr<Transfer> Link::find(TransferId transfer) {
  const std::lock_guard lock(mutex_);
  const auto found = transfers_.find(transfer);
  return found == transfers_.end() || closing() ? nullptr : found->second;
}

std::shared_ptr<Transfer> Link::find_read(TransferId transfer) {
  std::shared_ptr<Transfer> found = find(transfer);
  return found && found->spec.direction == Direction::read ? found : nullptr;
}

void Link::stop_writes(WindowId window, const Outcome& outcome) {
  std::vector<TransferId> stopped;
  std::unique_lock lock(mutex_);
  for (const auto& [id, transfer] : transfers_) {
    if (transfer->spec.mark.window == window) stopped.push_back(id);
  }
  lock.unlock();
  for (const TransferId id : stopped) on_ended(id, outcome);
}

void Link::on_ended(TransferId transfer, Outcome outcome) {
  std::unique_lock lock(mutex_);
  if (closing()) return;
  const auto ended = transfers_.extract(transfer);
  const bool open = state_ == State::open;
  lock.unlock();
  if (!ended) return;

  Transfer& stopped = *ended.mapped();
  stopped.outcome = std::move(outcome);
  stopped.local().revoke();
  if (stopped.local().on_device()) {
    if (open && stopped.spec.direction == Direction::read) flush_gpu_writes(&stopped.outcome);
    if (stopped.outcome.landed() && stopped.path == Path::pulled)
      context_.counters.gpu_to_gpu_bytes.add(stopped.local().bytes());
  }
  if (!stopped.outcome.landed() && open) {
    messages_->drop_revoked();
    if (bulk_) bulk_->drop_revoked();
    if (direct_) context_.reactor.wake(*direct_);
    for (const TransferId half : stopped.halves) {
      if (half != 0) on_ended(half, stopped.outcome);
    }
  } else if (stopped.outcome.landed() && stopped.spec.answers == 0 && stopped.spec.mark.chunk != half_chunk) {
    Counters& counters = context_.counters;
    (stopped.spec.direction == Direction::read ? counters.bytes_read : counters.bytes_written)
        .add(stopped.local().bytes());
  }
}

void Link::send(std::span<const std::byte> message) {
  if (state_ == State::open) messages_->send(FrameKind::user_message, message);
}

void Link::tell(const Message& message) {
  if (state_ == State::open) messages_->send(FrameKind::link_message, wire::encode(message));
}

void Link::describe(std::vector<RegionId> regions, Described callback) {
  std::unique_lock lock(mutex_);
  if (closing()) {
    lock.unlock();
    return callback(cause_, {});
  }
  const std::uint64_t query = ++last_query_;
  awaiting_description_.emplace(query, std::move(callback));
  lock.unlock();
  tell(Describe{query, std::move(regions)});
}

void Link::on_region_removed(RegionId region) {
  if (state_ != State::open) return;
  std::unique_lock lock(mutex_);
  bool known = described_.erase(region) > 0;
  lock.unlock();
  for (const auto& lane : {messages_, bulk_}) {
    if (!lane) continue;
    lane->drop_revoked();
    lane->with_pipe(
        [&](Pipe& pipe) { known = (pipe.loans() != nullptr && pipe.loans()->forget_ours(region)) || known; });
  }
  if (direct_) context_.reactor.wake(*direct_);
  if (known) tell(RegionGone{region});
  if (lender_) lender_->withdraw(region);
}

void Link::on_arrival(Arrival arrival) {
  heard_.store(true, std::memory_order_relaxed);
  if (arrival.outcome.status == Status::out_of_bounds) {
    context_.counters.refused_transfers.add();
    log::info("refused a write from {}: {}", peer_, arrival.outcome.reason);
  }
  flush_gpu_writes(&arrival.outcome);
  ++message_lane_holds_;  // Our user may close the link the moment it hears, before the answer has left.
  const bool for_user = arrival.mark.for_user() && arrival.mark.chunk != half_chunk;
  std::optional<Outcome> answer =
      for_user ? context_.user.on_arrival(*this, arrival) : std::move(arrival.outcome);
  if (answer) {
    messages_->send(FrameKind::link_message,
                    wire::encode(Message(Answer{arrival.transfer, std::move(*answer)})));
  }
  if (--message_lane_holds_ == 0) messages_->close();
}

void Link::on_frame(FrameKind kind, std::span<const std::byte> body) {
  heard_.store(true, std::memory_order_relaxed);
  if (kind == FrameKind::user_message) {
    flush_gpu_writes();  // It may say that a window's writes have drained.
    return context_.user.on_message(*this, body);
  }
  auto message = wire::decode<Message>(body);
  std::visit([this](auto& content) { on(content); }, message);
}

void Link::on(Answer& answer) {
  if (answer.outcome.landed() && find_read(answer.transfer)) throw_broken_protocol();
  on_ended(answer.transfer, std::move(answer.outcome));
}

void Link::on(Read& read) {
  if (read.transfer == 0) throw_broken_protocol();
  const auto source = std::make_shared<const Pieces>(std::move(read.source));
  const auto refuse = [this, asked = read.transfer](Outcome outcome) {
    if (outcome.status == Status::out_of_bounds) context_.counters.refused_transfers.add();
    if (!outcome.landed()) tell(Answer{asked, std::move(outcome)});
  };
  submit({.local = source.get(),
          .remote = &no_pieces,
          .owner = source,
          .answers = read.transfer,
          .reader = read.destination,
          .done = refuse});
}

void Link::on(Describe& request) {
  std::unique_lock lock(mutex_);  // So that a region is either missing here or announced as gone later.
  link_messages::Described reply{request.query, context_.registry.describe(request.regions)};
  for (const RegionFacts& region : reply.regions) {
    if (direct_) described_.insert(region.id);
  }
  lock.unlock();
  const std::vector<RegionFacts> told = direct_ ? reply.regions : std::vector<RegionFacts>();
  tell(std::move(reply));
  for (const RegionFacts& region : told) {  // That announcement may have overtaken the reply.
    if (context_.registry.describe({&region.id, 1}).empty()) tell(RegionGone{region.id});
  }
}

void Link::on(link_messages::Described& reply) {
  std::unique_lock lock(mutex_);
  const auto query = awaiting_description_.extract(reply.query);
  if (!query) return;
  if (direct_) remote_keys_.learn(reply.regions, peer_port_);
  lock.unlock();
  query.mapped()({}, std::move(reply.regions));
}

void Link::on(RegionGone& gone) {
  for (const auto& lane : {messages_, bulk_}) {
    if (!lane) continue;
    lane->with_pipe([&](Pipe& pipe) {
      if (pipe.loans() != nullptr) pipe.loans()->forget_theirs(gone.region);
    });
    context_.reactor.wake(*lane);  // That emptied its socket, of doorbells too.
  }
  const std::lock_guard lock(mutex_);
  remote_keys_.forget(gone.region);
}

void Link::on(Heartbeat& heartbeat) {
  if (heartbeat.wants_reply) tell(Heartbeat{false});
}

void Link::tick(Clock::time_point now) {
  std::unique_lock lock(mutex_);
  if (closing()) return;
  const bool open = state_ == State::open;
  const bool busy = !transfers_.empty() || !awaiting_description_.empty();
  std::optional<Outcome> failure;
  if (bulk_failure_ && ++ticks_since_bulk_failure_ > last_words_ticks) failure = bulk_failure_;
  for (const auto& [id, transfer] : transfers_) {
    if (now < transfer->spec.deadline) continue;
    failure = {Status::timed_out,
               open ? "a transfer did not finish in time" : "a transfer's time ran out while connecting"};
    break;
  }
  lock.unlock();

  if (failure) return close(*failure);
  if (!open) return;
  check_life(life_expected_.exchange(false) || busy);
  if (packer_) packer_->tick();
  if (busy || ++ticks_since_bulk_use_ % rest_after_ticks != 0) return;
  messages_->rest();
  if (bulk_) packer_ ? bulk_->rest_reader() : bulk_->rest();
}

void Link::check_life(bool work_open) {
  if (heard_.exchange(false)) silent_ticks_ = 0;
  if (!work_open) return;
  ++silent_ticks_;
  const long limit = std::max<long>(context_.silence / Reactor::tick_period, 4);
  if (silent_ticks_ == limit / 4) tell(Heartbeat{true});
  if (silent_ticks_ >= limit) {
    close({Status::peer_lost, fmt::format("the peer has said nothing for {} ms", context_.silence.count())});
  }
}

}  // namespace kvferry
