#pragma once

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <string_view>

#include "kvferry/outcome.hpp"

namespace kvferry::tools {

using Clock = std::chrono::steady_clock;

inline double seconds_in(Clock::duration time) { return std::chrono::duration<double>(time).count(); }
inline double seconds_since(Clock::time_point start) { return seconds_in(Clock::now() - start); }

/// The end of a command's --timeout.
class Deadline {
 public:
  explicit Deadline(std::chrono::milliseconds timeout) : timeout_(timeout), end_(Clock::now() + timeout) {}

  /// A little later, for waiting on something that has this deadline itself and gives a better reason.
  [[nodiscard]] Deadline with_grace() const {
    Deadline later = *this;
    later.end_ += std::chrono::seconds(1);
    return later;
  }

  /// Never zero, so that it is always a valid timeout.
  [[nodiscard]] std::chrono::milliseconds remaining() const {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(end_ - Clock::now());
    return std::max(left, std::chrono::milliseconds(1));
  }

  [[nodiscard]] bool passed() const { return Clock::now() >= end_; }

  [[nodiscard]] Error error(std::string_view doing) const {
    return {Status::timed_out,
            fmt::format("the --timeout of {} s ran out while {}", seconds_in(timeout_), doing)};
  }

  void check(std::string_view doing) const {
    if (passed()) throw error(doing);
  }

 private:
  std::chrono::milliseconds timeout_;
  Clock::time_point end_;
};

}  // namespace kvferry::tools
