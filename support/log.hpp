#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string_view>
#include <utility>

/// Logs to stderr, at the level that KVFERRY_LOG_LEVEL names. A message is always one printable line.
namespace kvferry::log {

enum class Level : std::uint8_t { debug, info, warning };

bool enabled(Level level);
void write(Level level, std::string_view message);

template <class... Args>
void at(Level level, fmt::format_string<Args...> format, Args&&... args) {
  if (enabled(level)) write(level, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  at(Level::debug, format, std::forward<Args>(args)...);
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  at(Level::info, format, std::forward<Args>(args)...);
}

template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  at(Level::warning, format, std::forward<Args>(args)...);
}

}  // namespace kvferry::log
