#include "control/agreement.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "control/request_book.hpp"

namespace kvferry::fanout {

Outcome from_rank(Rank rank, const Outcome& outcome) {
  return {outcome.status, fmt::format("rank {}: {}", rank, outcome.reason)};
}

std::vector<Standing> standings_in(const Poll& poll) {
  control::check_lengths(poll);
  std::vector<Standing> standings(poll.requests.size());
  for (std::size_t i = 0; i < standings.size(); ++i)
    standings[i] = {poll.requests[i], poll.codes[i], poll.landed[i]};
  return standings;
}

Agreement reduce(const std::vector<std::vector<Standing>>& by_rank) {
  struct Tally {
    Standing least{};
    Rank ranks = 0;  // How many, from rank 0 on, have it.
    std::optional<Rank> failed{};
  };
  std::unordered_map<RequestId, Tally> tallies;
  for (Rank rank = 0; rank < by_rank.size(); ++rank) {
    for (const Standing& each : by_rank[rank]) {
      Tally& tally = tallies.try_emplace(each.request, Tally{each}).first->second;
      tally.least.code = std::min(tally.least.code, each.code);
      tally.least.landed = std::min(tally.least.landed, each.landed);
      if (tally.ranks == rank) ++tally.ranks;
      if (each.code == Poll::failed && !tally.failed) tally.failed = rank;
    }
  }
  Agreement agreement;
  for (const Standing& each : by_rank.front()) {
    const Tally& tally = tallies.at(each.request);
    if (tally.ranks < by_rank.size()) continue;
    agreement.poll.requests.push_back(each.request);
    agreement.poll.codes.push_back(tally.least.code);
    agreement.poll.landed.push_back(tally.least.landed);
    agreement.failed_ranks.push_back(tally.failed);
  }
  return agreement;
}

Causes first_causes(const std::vector<std::vector<Failure>>& by_rank) {
  Causes own;
  Causes told;
  for (Rank rank = 0; rank < by_rank.size(); ++rank) {
    for (const Failure& each : by_rank[rank]) {
      if (each.began_here) own.try_emplace(each.request, from_rank(rank, each.outcome));
      if (each.outcome != control::RequestBook::failed_elsewhere())
        told.try_emplace(each.request, each.outcome);
    }
  }
  own.merge(told);
  return own;
}

}  // namespace kvferry::fanout
