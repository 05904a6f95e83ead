#pragma once

#include <span>

#include "transport/cuda/station.hpp"
#include "transport/lane.hpp"

namespace kvferry {

/// Tells host from GPU memory, and readies it for the NICs of `fabric`, if there is one. Throws Error.
RegionRecord enroll(std::span<std::byte> bytes, Fabric* fabric, cuda::Stations& stations);

}  // namespace kvferry
