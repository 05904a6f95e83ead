// How the benchmarks repeat work and sum it up.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#include "kit/deadline.hpp"

namespace kvferry::tools {

/// Keeps a fair sample of bounded size, so that a million short timings do not show up as memory use.
class Samples {
 public:
  void add(double value) {
    if (++count_ <= capacity) {
      kept_.push_back(value);
    } else if (const std::uint64_t place = random_() % count_; place < capacity) {
      kept_[place] = value;
    }
  }

  void time(const auto& work) {
    const Clock::time_point start = Clock::now();
    work();
    add(seconds_since(start));
  }

  [[nodiscard]] std::uint64_t count() const { return count_; }

  /// There must be a sample.
  [[nodiscard]] double median() const {
    std::vector<double> sorted = kept_;
    std::ranges::sort(sorted);
    return (sorted[(sorted.size() - 1) / 2] + sorted[sorted.size() / 2]) / 2;
  }

 private:
  static constexpr std::uint64_t capacity = 8192;

  std::vector<double> kept_;
  std::uint64_t count_ = 0;
  std::minstd_rand random_;
};

/// Repeats work in rounds that add up to about a second. A round's count is fixed before it starts, so that
/// the other process can be told.
class Rounds {
 public:
  static constexpr int total = 5;
  using Repeat = std::function<void(std::uint64_t count, Samples&)>;

  explicit Rounds(Repeat repeat, std::uint64_t least = 1) : repeat_(std::move(repeat)), least_(least) {}

  void warm_up() {
    Samples unused;
    run(least_, unused);  // First use says nothing about the pace.
    for (std::uint64_t count = least_; run(count, unused) < round_seconds / 4;) count *= 2;
  }

  void run_round() { run(std::max(least_, static_cast<std::uint64_t>(round_seconds / pace_)), samples_); }

  [[nodiscard]] const Samples& samples() const { return samples_; }

 private:
  static constexpr double round_seconds = 1.0 / total;

  double run(std::uint64_t count, Samples& samples) {
    const Clock::time_point start = Clock::now();
    repeat_(count, samples);
    const double seconds = seconds_since(start);
    pace_ = seconds / static_cast<double>(count);
    return seconds;
  }

  Repeat repeat_;
  std::uint64_t least_;
  double pace_ = round_seconds;
  Samples samples_;
};

}  // namespace kvferry::tools
