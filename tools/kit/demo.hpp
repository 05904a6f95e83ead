// What the demos share. The parent starts the ranks, and stands in for the receiving ones' all-reduce.
#pragma once

#include <deque>
#include <memory>
#include <string>

#include "kit/process.hpp"
#include "kvferry/engine.hpp"
#include "kvferry/room.hpp"

namespace kvferry::tools {

/// A demo stages only this request.
constexpr RequestId demo_request = 1;

/// What moved a rank's bytes over links of this transport: `cuda` if GPUs pulled them from each other.
inline Transport carrier(const Engine& engine, Transport transport) {
  for (const LinkInfo& link : engine.links()) {
    if (link.gpu_transport == Transport::cuda) return Transport::cuda;
  }
  return transport;
}

inline Message poll_message(const Poll& poll) {
  return {"poll", {{"code", poll.codes.at(0)}, {"landed", poll.landed.at(0)}}};
}

inline Poll poll_in(const Message& message) {
  message.expect("poll");
  return {{demo_request},
          {static_cast<std::int32_t>(message.at("code"))},
          {static_cast<std::int32_t>(message.at("landed"))}};
}

/// The parent's part in one round.
inline Poll reduce_once(std::deque<Child>& ranks) {
  std::optional<Poll> agreed;
  for (Child& rank : ranks) {
    const Poll poll = poll_in(rank.receive());
    agreed = agree(poll, agreed.value_or(poll));
  }
  for (Child& rank : ranks) rank.send(poll_message(*agreed));
  return *agreed;
}

/// A rank's part in every round. `take` gets what each settles. Throws Error if the request fails.
void settle_through(Channel& parent, auto& receiver, const auto& take) {
  for (;;) {
    const Poll mine = receiver.poll();
    parent.send(poll_message(mine));
    const Poll agreed = poll_in(parent.receive());
    const auto settled = receiver.settle(agreed);
    if (!settled.ended.empty()) require_landed(settled.ended.front().outcome);
    take(settled);
    if (!settled.ended.empty()) return;
    // A rank that is ahead waits in the reduction instead.
    if (mine.landed == agreed.landed) receiver.wait(std::chrono::milliseconds(10));
  }
}

/// The hidden subcommand that a rank runs.
template <class Options>
Command rank_command(const std::string& name, Flags (*flags)(Options&),
                     void (*work)(const Options&, const Deadline&, Channel&)) {
  const auto options = std::make_shared<Options>();
  const auto run_rank = [options, work](const Given&) {
    const Deadline deadline(options->run.timeout);
    work_for_parent(deadline, [&](Channel& parent) { work(*options, deadline, parent); });
  };
  return {.name = name, .summary = "", .flags = flags(*options), .run = run_rank};
}

}  // namespace kvferry::tools
