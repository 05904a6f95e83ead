// The order in which a handshake tries the RDMA ports of two engines.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

namespace kvferry {

struct PortChoice {
  std::size_t count = 0;
  std::optional<std::size_t> nearest{};  ///< To that engine's GPU.
};

struct PortPair {
  std::size_t ours = 0;
  std::size_t theirs = 0;
  friend bool operator==(const PortPair&, const PortPair&) = default;
};

/// The two that are nearest the GPUs, and then ports with the same number, because on a rail fabric only
/// those are joined.
inline std::vector<PortPair> port_pairs(const PortChoice& ours, const PortChoice& theirs) {
  constexpr std::size_t max_shifts = 64;
  std::vector<PortPair> pairs;
  if (ours.nearest && theirs.nearest) pairs.push_back({*ours.nearest, *theirs.nearest});
  const std::size_t start = ours.nearest.value_or(theirs.nearest.value_or(0));
  for (std::size_t shift = 0; shift < std::min(theirs.count, max_shifts); ++shift) {
    for (std::size_t step = 0; step < ours.count; ++step) {
      const std::size_t port = (start + step) % ours.count;
      const PortPair pair{port, (port + shift) % theirs.count};
      if (pairs.empty() || pair != pairs.front()) pairs.push_back(pair);
    }
  }
  return pairs;
}

}  // namespace kvferry
