// The words that the rules and the transports share. Not installed.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <tuple>

#include "kvferry/region.hpp"

namespace kvferry {

using Clock = std::chrono::steady_clock;

using LinkId = std::uint64_t;

/// Never reused within an engine.
using WindowId = std::uint64_t;
/// One-sided calls name no window, and may touch any region.
inline constexpr WindowId no_window = 0;

/// Offsets into a region: `begin` is inside and `end` is not.
struct Extent {
  RegionId region = 0;
  std::uint64_t begin = 0;
  std::uint64_t end = 0;

  [[nodiscard]] std::uint64_t size() const { return end - begin; }
  [[nodiscard]] bool contains(const Extent& other) const {
    return region == other.region && begin <= other.begin && other.end <= end;
  }
};

/// What the target is told once a write's bytes are in place.
struct Mark {
  static constexpr std::size_t max_note_bytes = 1024;

  WindowId window = no_window;
  std::uint32_t chunk = 0;
  /// The window has no chunk with a higher number. A write without a window clears it to get an answer.
  bool last = true;
  std::string note{};

  [[nodiscard]] bool for_user() const { return window != no_window || !note.empty(); }
  /// If not, the target need not hear of the write at all.
  [[nodiscard]] bool matters() const { return for_user() || !last; }
  static auto members(auto& self) { return std::tie(self.window, self.chunk, self.last, self.note); }
};

}  // namespace kvferry
