// What the processes of a demo or a benchmark tell each other.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "kvferry/outcome.hpp"

namespace kvferry::tools {

struct Message {
  std::string kind;
  std::map<std::string, std::uint64_t> numbers{};
  std::string text{};

  /// Throws Error if it is missing.
  [[nodiscard]] std::uint64_t at(const std::string& name) const;
  /// Throws Error if it is of another kind.
  void expect(std::string_view wanted) const;
};

/// One line of JSON.
std::string encode(const Message& message);
/// A message that decode() throws as that error. It fits in a notification.
Message failure_message(const Error& error);
/// Throws Error, naming `sender`, for a malformed message or a failure.
Message decode(std::string_view line, std::string_view sender);

inline void require_landed(const Outcome& outcome) {
  if (!outcome.landed()) throw Error(outcome);
}

}  // namespace kvferry::tools
