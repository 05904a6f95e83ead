// What a group's ranks conclude from one another's polls and failures. Every rank concludes the same.
#pragma once

#include <cstdint>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "kvferry/fanout.hpp"

namespace kvferry::fanout {

using Rank = std::uint32_t;

/// The outcome, with the rank's number before its reason.
Outcome from_rank(Rank rank, const Outcome& outcome);

/// One request of a poll.
struct Standing {
  RequestId request = 0;
  std::int32_t code = 0;
  std::int32_t landed = 0;
};

/// Throws Error if the poll's lists differ in length.
std::vector<Standing> standings_in(const Poll& poll);
Agreement reduce(const std::vector<std::vector<Standing>>& by_rank);

/// How a request ended on one rank.
struct Failure {
  RequestId request = 0;
  Outcome outcome{};
  bool began_here = false;

  static auto members(auto& self) { return std::tie(self.request, self.outcome, self.began_here); }
};

using Causes = std::unordered_map<RequestId, Outcome>;

/// For each request: the failure of the lowest rank where one began, else what a sender said.
Causes first_causes(const std::vector<std::vector<Failure>>& by_rank);

}  // namespace kvferry::fanout
