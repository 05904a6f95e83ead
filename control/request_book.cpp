#include "control/request_book.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace kvferry {

void control::check_lengths(const Poll& poll) {
  if (poll.codes.size() == poll.requests.size() && poll.landed.size() == poll.requests.size()) return;
  throw Error(Status::invalid_argument, "a poll needs one code and one count for each request");
}

Poll agree(Poll mine, const Poll& other) {
  control::check_lengths(mine);
  control::check_lengths(other);
  if (mine.requests != other.requests)
    throw Error(Status::mismatch, "the ranks have staged different requests");
  for (std::size_t i = 0; i < mine.requests.size(); ++i) {
    mine.codes[i] = std::min(mine.codes[i], other.codes[i]);
    mine.landed[i] = std::min(mine.landed[i], other.landed[i]);
  }
  return mine;
}

namespace control {

void RequestBook::stage(RequestId request, std::size_t items) {
  if (by_id_.contains(request)) {
    throw Error(Status::invalid_argument, fmt::format("request {} is already staged", request));
  }
  const Request staged{
      .id = request, .landed = std::vector<bool>(items), .quiet = ending_ == Ending::with_items};
  by_id_.emplace(request, in_order_.insert(in_order_.end(), staged));
}

void RequestBook::on_landed(RequestId request, std::size_t item) {
  Request& staged = *by_id_.at(request);
  staged.landed.at(item) = true;
  while (staged.leading < staged.landed.size() && staged.landed[staged.leading]) ++staged.leading;
}

void RequestBook::on_quiet(RequestId request, bool safe) {
  Request& staged = *by_id_.at(request);
  staged.quiet = true;
  staged.safe = safe;
}

// Reduced by MIN, the two marks survive only if every rank has failed and is quiet.
std::int32_t RequestBook::count_of(const Request& request) const {
  if (ending_ == Ending::when_quiet && request.failure && request.quiet)
    return request.safe ? Poll::stopped : Poll::unstoppable;
  return static_cast<std::int32_t>(request.leading);
}

bool RequestBook::fail(RequestId request, const Outcome& outcome, bool hearsay) {
  const auto found = by_id_.find(request);
  if (found == by_id_.end() || found->second->failure) return false;
  found->second->failure = outcome;
  found->second->failed_here = !hearsay;
  return true;
}

Poll RequestBook::poll() const {
  Poll poll;
  poll.requests.reserve(by_id_.size());
  poll.codes.reserve(by_id_.size());
  poll.landed.reserve(by_id_.size());
  for (const Request& request : in_order_) {
    const std::int32_t code = request.complete() ? Poll::complete : Poll::receiving;
    poll.requests.push_back(request.id);
    poll.codes.push_back(request.failure ? Poll::failed : code);
    poll.landed.push_back(count_of(request));
  }
  return poll;
}

void RequestBook::check(const Poll& agreed) {
  check_lengths(agreed);
  ++checks_;
  for (std::size_t i = 0; i < agreed.requests.size(); ++i) {
    const auto found = by_id_.find(agreed.requests[i]);
    if (found == by_id_.end() || std::exchange(found->second->last_checked, checks_) == checks_) {
      throw Error(Status::invalid_argument,
                  fmt::format("request {} is not staged, or is named twice", agreed.requests[i]));
    }
    const Request& request = *found->second;
    const std::int32_t code = agreed.codes[i];
    const std::int32_t most =
        code == Poll::failed ? count_of(request) : static_cast<std::int32_t>(request.leading);
    if (code < Poll::failed || code > Poll::complete || agreed.landed[i] < 0 || agreed.landed[i] > most ||
        (code == Poll::complete && !request.complete())) {
      throw Error(
          Status::invalid_argument,
          fmt::format("request {} cannot have code {} with {} items landed: this rank has {} of {}; reduce "
                      "both lists by MIN",
                      request.id, code, agreed.landed[i], request.leading, request.landed.size()));
    }
  }
}

// A failure of ours since the poll does not count yet: the other ranks act on what was agreed, and so must
// we.
std::vector<RequestBook::Settlement> RequestBook::settle(const Poll& agreed) {
  check(agreed);
  std::vector<Settlement> settlements;
  for (std::size_t i = 0; i < agreed.requests.size(); ++i) {
    if (agreed.codes[i] == Poll::receiving && agreed.landed[i] == 0) continue;
    const auto found = by_id_.find(agreed.requests[i]);
    Request& request = *found->second;
    Settlement settlement{request.id, request.handed_out, request.handed_out};
    if (agreed.codes[i] == Poll::failed) {
      settlement.failed_elsewhere = fail(request.id, failed_elsewhere(), true);
      settlement.failed_here = request.failed_here;
      settlement.held = agreed.landed[i] == Poll::unstoppable;
      if (ending_ == Ending::with_items || agreed.landed[i] >= Poll::unstoppable)
        settlement.ending = request.failure;
    } else {
      if (agreed.codes[i] == Poll::complete) settlement.ending.emplace();
      const std::size_t landed = settlement.ending ? request.landed.size() : agreed.landed[i];
      settlement.end_item = request.handed_out = std::max(request.handed_out, landed);
    }
    if (settlement.ending) {
      in_order_.erase(found->second);
      by_id_.erase(found);
    }
    settlements.push_back(std::move(settlement));
  }
  return settlements;
}

}  // namespace control
}  // namespace kvferry
