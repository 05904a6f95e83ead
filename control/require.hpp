// Refusing a caller's bad arguments.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <initializer_list>

#include "kvferry/outcome.hpp"

namespace kvferry::control {

template <class... Args>
void require(bool holds, fmt::format_string<Args...> format, Args&&... args) {
  if (!holds) throw Error(Status::invalid_argument, fmt::format(format, std::forward<Args>(args)...));
}

/// Small enough that a few of them can be added. Throws Error.
inline std::uint64_t product(std::initializer_list<std::uint64_t> factors) {
  std::uint64_t result = 1;
  for (const std::uint64_t factor : factors) {
    require(!__builtin_mul_overflow(result, factor, &result) && result >> 60U == 0,
            "a layout's sizes are too large");
  }
  return result;
}

}  // namespace kvferry::control
