// Whether the buffers of a KV layout share bytes.
#pragma once

#include <cstdint>
#include <set>
#include <span>

#include "control/kv_layout.hpp"

namespace kvferry::control {

/// Two parts with page lists of their own that lie in the same memory, as a hybrid model's may.
struct SharedPool {
  std::size_t first_part = 0;
  std::size_t second_part = 0;
  std::uint64_t distance = 0;  ///< From a buffer of the first to one of the second.

  friend auto operator<=>(const SharedPool&, const SharedPool&) = default;
};

/// Throws Error if a buffer leaves its region, or shares a byte with itself or with another that has the same
/// page list. Gives the overlaps that are harmless as long as the lists keep apart.
std::set<SharedPool> check_buffers(const KvLayout& layout);

/// `lists` has one for each part. Throws Error if two of their pages share a byte.
void check_pages_apart(const KvLayout& layout, const std::set<SharedPool>& pools,
                       std::span<const TokenPages> lists);

}  // namespace kvferry::control
