#pragma once

#include <chrono>
#include <thread>

namespace kvferry::test {

using namespace std::chrono_literals;

/// Only a broken test waits this long.
inline constexpr std::chrono::seconds patience{60};

/// For states that raise no event to wait on.
inline bool eventually(auto condition) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

}  // namespace kvferry::test
