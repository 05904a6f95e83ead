#pragma once

#include "common/catch.hpp"
#include "control/actions.hpp"

namespace kvferry::test {

using namespace std::chrono_literals;
using namespace control;

/// Removes the actions, or the sent messages, of one kind.
template <class T>
std::vector<T> take(Actions& actions) {
  std::vector<T> taken;
  std::erase_if(actions, [&](const Action& action) {
    const T* found = nullptr;
    if constexpr (std::is_constructible_v<Message, T>) {
      if (const auto* send = std::get_if<Send>(&action)) found = std::get_if<T>(&send->message);
    } else {
      found = std::get_if<T>(&action);
    }
    if (found != nullptr) taken.push_back(*found);
    return found != nullptr;
  });
  return taken;
}

template <class T>
T take_one(Actions& actions) {
  const std::vector<T> taken = take<T>(actions);
  REQUIRE(taken.size() == 1);
  return taken.front();
}

}  // namespace kvferry::test
