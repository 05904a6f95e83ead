// What the hardware allows a transfer of GPU memory, by one contiguous copy of as many bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kvferry::tools {

/// Both give the median time for `bytes`. They read `pool`, on GPU 0, and leave it as it is.
double device_copy_seconds(std::span<const std::byte> pool, std::uint64_t bytes);
/// To or from pinned memory, whichever is slower.
double bus_seconds(std::span<const std::byte> pool, std::uint64_t bytes);

}  // namespace kvferry::tools
