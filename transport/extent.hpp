// Checks one side of a batch, once, so that nothing needs checking for each piece.
#pragma once

#include <cstdint>
#include <vector>

#include "kvferry/detail/grant.hpp"
#include "kvferry/pieces.hpp"

namespace kvferry {

struct Measure {
  std::uint64_t bytes = 0;
  std::uint64_t pieces = 0;
  std::vector<Extent> extents{};  ///< What each field reaches.
};

/// Throws Error if the counts do not add up, a piece is empty or a sum wraps. Trusts nothing in `pieces`.
Measure measure(const Pieces& pieces);

/// Throws Error unless the extent lies within a region of `size` bytes.
void check_within(const Extent& extent, std::uint64_t size);
[[noreturn]] void throw_malformed_batch();
[[noreturn]] void throw_unregistered(RegionId region);

}  // namespace kvferry
