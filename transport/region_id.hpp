// A region's id also says where its memory is, so a peer can choose a path without asking.
#pragma once

#include <cstdint>
#include <tuple>

#include "kvferry/pieces.hpp"

namespace kvferry {

/// The host, or a GPU by its ordinal in the region's own process.
using Place = std::int32_t;
inline constexpr Place host_place = -1;
inline constexpr Place several_places = -2;
inline constexpr Place max_place = 62;

/// Of a region, or of all that one side of a batch uses.
struct Whereabouts {
  Place place = host_place;
  bool hidden_from_nic = false;  ///< GPU memory without GPUDirect.
  bool remappable = false;       ///< VMM memory.

  static auto members(auto& self) { return std::tie(self.place, self.hidden_from_nic, self.remappable); }
};

/// The rest of an id counts up from a random number. The top bit stays clear.
inline constexpr unsigned region_serial_bits = 55;

constexpr RegionId make_region_id(std::uint64_t serial, const Whereabouts& where) {
  const RegionId tag = static_cast<RegionId>(where.place + 1) << 2U | (where.hidden_from_nic ? 2U : 0U) |
                       (where.remappable ? 1U : 0U);
  return tag << region_serial_bits | serial;
}

constexpr Whereabouts whereabouts_of(RegionId region) {
  const RegionId tag = region >> region_serial_bits;
  return {static_cast<Place>(tag >> 2U & 63U) - 1, (tag & 2U) != 0, (tag & 1U) != 0};
}

inline Whereabouts whereabouts_of(const Pieces& side) {
  Whereabouts all = side.fields.empty() ? Whereabouts() : whereabouts_of(side.fields.front().region);
  for (const Pieces::Field& field : side.fields) {
    const Whereabouts each = whereabouts_of(field.region);
    all = {each.place == all.place ? all.place : several_places, all.hidden_from_nic || each.hidden_from_nic,
           all.remappable || each.remappable};
  }
  return all;
}

}  // namespace kvferry
