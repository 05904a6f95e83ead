// What two links say about GPU memory that one maps from the other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <tuple>
#include <variant>
#include <vector>

#include "kvferry/outcome.hpp"
#include "transport/region_id.hpp"

namespace kvferry::link_messages {

/// Passed ahead of it: the link's lifeline, if it says so, or a socket, if the description has descriptors.
struct GpuOffer {
  RegionId region = 0;
  Place gpu = 0;                ///< The target's.
  std::uint64_t local_key = 0;  ///< For a target in the same process: see borrow_locally(). 0 for VMM memory.
  std::vector<std::byte> description{};  ///< Empty if the memory cannot be exported.
  bool with_lifeline = false;

  static auto members(auto& self) {
    return std::tie(self.region, self.gpu, self.local_key, self.description, self.with_lifeline);
  }
};

struct GpuMapped {
  RegionId region = 0;
  Place gpu = 0;
  Outcome outcome{};
  static auto members(auto& self) { return std::tie(self.region, self.gpu, self.outcome); }
};

struct GpuWithdrawn {
  RegionId region = 0;
};

struct GpuUnmapped {
  RegionId region = 0;
};

using GpuMessage = std::variant<GpuOffer, GpuMapped, GpuWithdrawn, GpuUnmapped>;

}  // namespace kvferry::link_messages
