// Which of a batch's bytes a NIC writes directly, and which are packed.
//
// A run is what is contiguous on both sides, within one field. It is small up to `threshold` bytes. Both
// functions cost what the batch's page lists, fields and spans do, however many pieces those stand for.
#pragma once

#include <cstdint>
#include <functional>

#include "kvferry/pieces.hpp"

namespace kvferry {

enum class Route : std::uint8_t { direct, packed, split };

/// A NIC gets through fewer than this, at about 10 a microsecond, before the target's CPU could answer.
inline constexpr std::uint64_t min_packed_runs = 128;
/// Copying less than this, at about 17 GB/s, costs less than the round trip that joins two halves.
inline constexpr std::uint64_t min_direct_bytes = 256 << 10;

struct Sides {
  Pieces local;
  Pieces remote;
};

struct Halves {
  Sides small;
  Sides large;
};

/// The two sides have the same shape, and `local` has passed measure().
Route choose_route(const Pieces& local, const Pieces& remote, std::uint64_t threshold);
Halves split(const Pieces& local, const Pieces& remote, std::uint64_t threshold);
/// The fields that are `chosen`, by their index, make the `large` half, and the others the `small` one.
Halves split_by_field(const Pieces& local, const Pieces& remote,
                      const std::function<bool(std::size_t)>& chosen);

}  // namespace kvferry
