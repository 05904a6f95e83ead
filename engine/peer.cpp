// The one-sided calls.
#include <fmt/core.h>

#include <algorithm>

#include "engine/core.hpp"
#include "engine/waiting.hpp"
#include "kvferry/ready.hpp"

namespace kvferry {

struct Completion::State {
  explicit State(std::shared_ptr<EngineCore> engine) : core(std::move(engine)) {}

  void finish(Outcome result) {
    outcome = std::move(result);
    ended.set();
    if (told) told->set();
  }

  const std::shared_ptr<EngineCore> core;
  Outcome outcome;
  Event ended;
  std::optional<Ready> told;  // Only for a Completion, so that blocking calls do not pay for it.
  std::weak_ptr<Link> link;
};

namespace {

using State = Completion::State;

static_assert(TransferOptions::max_notification_bytes == Mark::max_note_bytes);

std::shared_ptr<State> start(const std::shared_ptr<EngineCore>& core, const std::string& address,
                             Direction direction, const Batch& batch, std::shared_ptr<const Batch> owner,
                             const TransferOptions& options) {
  auto state = std::make_shared<State>(core);
  if (owner) state->told.emplace();
  Hub& hub = core->hub();
  if (options.notification.size() > (direction == Direction::write ? Mark::max_note_bytes : 0)) {
    state->finish(
        {Status::invalid_argument,
         fmt::format("a notification has at most {} bytes, and only a write has one", Mark::max_note_bytes)});
  } else if (batch.local().groups.empty() && options.notification.empty()) {
    state->finish({});
  } else {
    Mark mark{.note = options.notification};
    const std::shared_ptr<Link> link = hub.link_to(address);
    state->link = link;
    link->submit({.direction = direction,
                  .local = &batch.local(),
                  .remote = &batch.remote(),
                  .owner = std::move(owner),
                  .mark = std::move(mark),
                  .deadline = deadline_after(options.timeout.value_or(hub.config().deadlines.transfer)),
                  .done = [state](Outcome outcome) { state->finish(std::move(outcome)); }});
  }
  return state;
}

Outcome run(const std::shared_ptr<EngineCore>& core, const std::string& address, Direction direction,
            const Batch& batch, const TransferOptions& options) {
  Reactor& reactor = core->hub().reactor();
  std::optional<Reactor::Waiter> waiter(std::in_place, reactor);
  const auto state = start(core, address, direction, batch, nullptr, options);
  if (!wait_for(reactor, waiter, state->ended)) {
    if (const auto link = state->link.lock()) link->close(interrupted_outcome());
    reactor.wait(state->ended);
  }
  return state->outcome;
}

// Blocks until `ask` has called the function that it is given, and throws what that was told.
void await(const std::shared_ptr<EngineCore>& core, auto ask) {
  const auto state = std::make_shared<State>(core);
  ask([state](const Outcome& outcome) { state->finish(outcome); });
  if (!wait_for(core->hub().reactor(), state->ended)) throw Error(interrupted_outcome());
  if (!state->outcome.landed()) throw Error(state->outcome);
}

std::shared_ptr<Link> open_link(const std::shared_ptr<EngineCore>& core, const std::string& address) {
  std::shared_ptr<Link> link = core->hub().link_to(address);
  await(core, [&](const auto& done) { link->when_open(done); });
  return link;
}

}  // namespace

std::optional<Outcome> Completion::poll() const {
  return state_->ended.is_set() ? std::optional(state_->outcome) : std::nullopt;
}

Outcome Completion::wait() const {
  state_->core->hub().reactor().wait(state_->ended);
  return state_->outcome;
}

std::optional<Outcome> Completion::wait(std::chrono::milliseconds timeout) const {
  wait_for(state_->core->hub().reactor(), state_->ended, deadline_after(timeout));
  return poll();
}

void Completion::then(std::function<void()> callback) const { state_->told->then(std::move(callback)); }

std::vector<RemoteRegion> Peer::regions() const {
  const auto regions =
      std::make_shared<std::vector<RemoteRegion>>();  // The answer may outlive an interruption.
  await(core_, [&](const auto& done) {
    open_link(core_, address_)
        ->describe({}, [regions, done](const Outcome& outcome, std::vector<RegionFacts> all) {
          for (RegionFacts& facts : all)
            regions->push_back({facts.id, facts.size, facts.address, std::move(facts.name)});
          done(outcome);
        });
  });
  return std::move(*regions);
}

RemoteRegion Peer::region(std::string_view name) const {
  const std::vector<RemoteRegion> all = regions();
  const auto found = std::ranges::find(all.rbegin(), all.rend(), name, &RemoteRegion::name);
  if (found != all.rend()) return *found;
  throw Error(Status::out_of_bounds, fmt::format("{} has no region named '{}'", address_, printable(name)));
}

Transport Peer::transport() const { return open_link(core_, address_)->transport(); }

Outcome Peer::write(const Batch& batch, const TransferOptions& options) const {
  return run(core_, address_, Direction::write, batch, options);
}

Outcome Peer::read(const Batch& batch, const TransferOptions& options) const {
  return run(core_, address_, Direction::read, batch, options);
}

Completion Peer::start_write(Batch batch, const TransferOptions& options) const {
  const auto owner = std::make_shared<const Batch>(std::move(batch));
  return Completion(start(core_, address_, Direction::write, *owner, owner, options));
}

Completion Peer::start_read(Batch batch, const TransferOptions& options) const {
  const auto owner = std::make_shared<const Batch>(std::move(batch));
  return Completion(start(core_, address_, Direction::read, *owner, owner, options));
}

}  // namespace kvferry
