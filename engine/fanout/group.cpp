#include <fmt/core.h>

#include <deque>
#include <set>

#include "control/agreement.hpp"
#include "control/kv_layout.hpp"
#include "engine/fanout/back_end.hpp"
#include "engine/fanout/sharing.hpp"
#include "support/interrupt.hpp"

namespace kvferry {
namespace {

using fanout::Failure;

template <class T>
std::vector<std::vector<T>> by_rank(const fanout::Bodies& bodies) {
  std::vector<std::vector<T>> lists(bodies.size());
  std::ranges::transform(bodies, lists.begin(), wire::decode<std::vector<T>>);
  return lists;
}

bool wait_for(GroupCompletion::State& running, Clock::time_point deadline) {
  return wait_unless_interrupted(deadline,
                                 [&](Clock::time_point until) { return running.wait_until(until); });
}

}  // namespace

struct Group::Impl {
  Impl(Engine& engine, const GroupConfig& config)
      : core(engine.core()),
        place{config.rank, config.size},
        mesh(std::make_shared<fanout::Mesh>(core, config)) {
    try {
      back_end = config.nccl ? open_nccl_back_end(mesh, *config.nccl) : open_host_back_end(mesh);
    } catch (const Error&) {
      mesh->leave();
      throw;
    }
  }

  /// Runs this rank's part of a new call. If that throws, the other ranks hear why instead of waiting.
  auto begin_call(auto prepare) {
    const std::uint64_t call = mesh->next_call();
    try {
      return prepare(call);
    } catch (const Error& error) {
      refuse(call, error.outcome());
      throw;
    }
  }

  void refuse(std::uint64_t call, const Outcome& reason) const {
    mesh->say({call}, {.outcome = reason}, Clock::time_point::max(), [](const auto&...) {});
  }

  GroupCompletion start(auto make_plan) {
    while (!open.empty() && open.front()->poll()) open.pop_front();
    return GroupCompletion(open.emplace_back(
        begin_call([&](std::uint64_t call) { return back_end->start(call, make_plan()); })));
  }

  Agreement agree(const Poll& mine) {
    const auto [call, body] = begin_call(
        [&](std::uint64_t number) { return std::pair(number, wire::encode(fanout::standings_in(mine))); });
    return fanout::reduce(
        by_rank<fanout::Standing>(mesh->exchange({call}, {"an agreement of polls", body}, mesh->deadline())));
  }

  auto settle(auto& receiver) {
    auto settled = receiver.settle(agree(receiver.poll()).poll);
    const std::set<RequestId> here(settled.failed_here.begin(), settled.failed_here.end());
    std::vector<Failure> ours;
    for (const auto& ended : settled.ended) {
      if (!ended.outcome.landed())
        ours.push_back({ended.request, ended.outcome, here.contains(ended.request)});
    }
    if (ours.empty()) return settled;
    const auto causes = exchange_failures(ours);
    for (auto& ended : settled.ended) {
      if (causes.contains(ended.request)) ended.outcome = causes.at(ended.request);
    }
    return settled;
  }

  // If the group breaks just now, what was settled must still be handed out. The next call tells.
  fanout::Causes exchange_failures(const std::vector<Failure>& ours) const {
    try {
      const fanout::Word word{"the reasons of failed requests", wire::encode(ours)};
      return fanout::first_causes(
          by_rank<Failure>(mesh->exchange({mesh->next_call()}, word, mesh->deadline())));
    } catch (const Error& error) {
      mesh->fail(error.outcome());
      return {};
    }
  }

  const std::shared_ptr<EngineCore> core;
  const fanout::Place place;
  const std::shared_ptr<fanout::Mesh> mesh;
  std::unique_ptr<fanout::BackEnd> back_end;
  fanout::Caches caches;
  std::deque<fanout::Running> open;
};

std::optional<Outcome> GroupCompletion::poll() const { return state_->poll(); }
bool GroupCompletion::memory_held() const { return state_->memory_held(); }

Outcome GroupCompletion::wait() const {
  state_->wait_until(Clock::time_point::max());
  return *poll();
}

std::optional<Outcome> GroupCompletion::wait(std::chrono::milliseconds timeout) const {
  wait_for(*state_, deadline_after(timeout));
  return poll();
}

Group::Group(Engine& engine, const GroupConfig& config) {
  if (config.size > GroupConfig::max_size || config.rank >= config.size) {
    throw Error(Status::invalid_argument, fmt::format("there is no rank {} of {}: a group has 1 to {} ranks",
                                                      config.rank, config.size, GroupConfig::max_size));
  }
  if (config.timeout.count() <= 0 || config.forming_timeout.count() <= 0)
    throw Error(Status::invalid_argument, "a group's timeouts must be positive");
  impl_ = std::make_shared<Impl>(engine, config);
}

Group::~Group() {
  if (impl_->core->leak_if_forked(impl_)) return;
  for (const fanout::Running& running : impl_->open) {
    if (wait_for(*running, Clock::time_point::max())) continue;
    impl_->mesh->fail(fanout::from_rank(rank(), interrupted_outcome()));
    running->wait_until(Clock::time_point::max());
  }
  impl_->back_end.reset();
  impl_->mesh->leave();
}

std::uint32_t Group::rank() const { return impl_->place.rank; }
std::uint32_t Group::size() const { return impl_->place.size; }

void Group::register_cache(const std::string& name, KvLayout layout) {
  impl_->caches.insert_or_assign(name, control::checked(std::move(layout)));
}

KvRequest Group::share_of(const std::string& cache, KvRequest request) const {
  return fanout::share_of(impl_->place, impl_->caches, cache, std::move(request));
}

GroupCompletion Group::broadcast(const Broadcast& broadcast) {
  return impl_->start([&] { return plan_broadcast(impl_->place, impl_->caches, broadcast); });
}

GroupCompletion Group::reassemble(const EmbeddingReceiverConfig& config, std::span<const WholeItem> items) {
  return impl_->start([&] { return plan_reassembly(impl_->place, config, items); });
}

GroupCompletion Group::replicate(const std::string& cache, const KvRequest& request,
                                 std::optional<LayerRange> layers) {
  return impl_->start([&] { return plan_replication(impl_->place, impl_->caches, cache, request, layers); });
}

void Group::refuse(const Outcome& reason) {
  if (reason.landed()) throw Error(Status::invalid_argument, "a refusal needs the status of a failure");
  impl_->refuse(impl_->mesh->next_call(), reason);
}

Agreement Group::agree(const Poll& mine) { return impl_->agree(mine); }
Settled Group::settle(EmbeddingReceiver& receiver) { return impl_->settle(receiver); }
KvSettled Group::settle(KvReceiver& receiver) { return impl_->settle(receiver); }

SharedGpuMemory Group::share_gpu_memory(std::span<std::byte> mine) {
  return fanout::share_gpu_memory(*impl_->mesh, mine);
}

}  // namespace kvferry
