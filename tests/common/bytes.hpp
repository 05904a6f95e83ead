// Test data in which every byte depends on where it belongs.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <vector>

namespace kvferry::test {

using Bytes = std::vector<std::byte>;

/// What a destination holds before anything is written.
inline constexpr std::byte guard{0xEE};

namespace detail {

// A prime length, so that no misplaced power-of-two piece can match. Copying from it keeps unoptimised and
// emulated runs quick.
inline const Bytes& noise() {
  static const Bytes table = [] {
    Bytes bytes(65521);
    std::uint64_t state = 1;
    for (std::byte& byte : bytes) {
      state = state * 6364136223846793005U + 1442695040888963407U;
      byte = static_cast<std::byte>((state >> 33U) % std::to_integer<unsigned>(guard));
    }
    return bytes;
  }();
  return table;
}

inline bool each_part(std::size_t size, std::uint64_t seed, std::uint64_t offset, auto use) {
  for (std::size_t done = 0; done < size;) {
    const std::size_t at = (seed % noise().size() * 7919 + offset + done) % noise().size();
    const std::size_t length = std::min(size - done, noise().size() - at);
    if (!use(done, &noise()[at], length)) return false;
    done += length;
  }
  return true;
}

}  // namespace detail

/// Writes pattern `seed`, from its byte `offset` on. No byte of a pattern is the guard.
inline void fill(std::span<std::byte> bytes, std::uint64_t seed, std::uint64_t offset = 0) {
  detail::each_part(bytes.size(), seed, offset,
                    [&](std::size_t at, const std::byte* part, std::size_t length) {
                      return std::memcpy(&bytes[at], part, length) != nullptr;
                    });
}

inline bool holds(std::span<const std::byte> bytes, std::uint64_t seed, std::uint64_t offset = 0) {
  return detail::each_part(bytes.size(), seed, offset,
                           [&](std::size_t at, const std::byte* part, std::size_t length) {
                             return std::memcmp(&bytes[at], part, length) == 0;
                           });
}

inline void wipe(std::span<std::byte> bytes) {
  std::memset(bytes.data(), std::to_integer<int>(guard), bytes.size());
}

inline bool untouched(std::span<const std::byte> bytes) {
  return bytes.empty() ||
         (bytes[0] == guard && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

inline bool same(std::span<const std::byte> a, std::span<const std::byte> b) {
  return a.size() == b.size() && (a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0);
}

}  // namespace kvferry::test
