// What makes a KV layout, and a list of its pages, sound.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kvferry/kv.hpp"

namespace kvferry::control {

/// `first` is inside and `end` is not.
struct Interval {
  std::uint64_t first = 0;
  std::uint64_t end = 0;

  [[nodiscard]] bool empty() const { return end <= first; }
  [[nodiscard]] std::uint64_t size() const { return empty() ? 0 : end - first; }
  [[nodiscard]] bool covers(Interval other) const {
    return other.empty() || (first <= other.first && other.end <= end);
  }
  friend Interval operator&(Interval a, Interval b) {
    return {std::max(a.first, b.first), std::min(a.end, b.end)};
  }
};

/// Cut a whole into `parts` equal parts, and again into `cuts`: which of the second does part `index` touch?
/// That pairs heads with ranks, and the ranks of one side with those of the other.
constexpr Interval overlapping(std::uint64_t index, std::uint64_t parts, std::uint64_t cuts) {
  return {index * cuts / parts, ((index + 1) * cuts + parts - 1) / parts};
}

/// A layout's parts are numbered with the cache first.
inline std::size_t part_count(const KvLayout& layout) { return 1 + layout.extras.size(); }
inline const KvPart& part_at(const KvLayout& layout, std::size_t index) {
  return index == 0 ? layout.cache : layout.extras[index - 1];
}

inline std::uint64_t head_bytes(const KvPart& part) { return part.head_size * size_of(part.dtype); }

/// Gives the layout back. Throws Error if it is malformed, leaves its regions or overlaps itself.
KvLayout checked(KvLayout layout);

/// A page list with nothing left unsaid.
struct TokenPages {
  Interval tokens{};
  std::vector<std::uint32_t> pages{};

  static auto members(auto& self) { return std::tie(self.tokens, self.pages); }
};

/// Throws Error unless the pages hold the tokens.
void check_holds(const TokenPages& list, std::uint32_t page_tokens, const std::string& part);

/// A list for each part: empty for one that is not named, and the cache's for one that follows it. A prompt
/// has at most `tokens`. Throws Error if a list does not hold its tokens, or leaves the pool.
std::vector<TokenPages> lists_by_part(const KvLayout& layout, const KvPages& pages, std::uint64_t tokens);

inline constexpr std::uint64_t max_tokens = std::uint64_t{1} << 40U;

}  // namespace kvferry::control
