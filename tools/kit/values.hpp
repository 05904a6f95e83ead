// Values as people type them. Whatever refuses one throws Error with `invalid_argument`, which is exit 2.
#pragma once

#include <fmt/core.h>

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "kvferry/config.hpp"
#include "kvferry/outcome.hpp"

namespace kvferry::tools {

template <class... Args>
Error bad_input(fmt::format_string<Args...> format, Args&&... args) {
  return {Status::invalid_argument, fmt::format(format, std::forward<Args>(args)...)};
}

std::string_view trim(std::string_view text);
/// Trimmed and in lower case.
std::string fold(std::string_view text);

std::uint64_t parse_number(std::string_view text, std::uint64_t least, std::uint64_t most);
/// At least one byte: "4096", "4KiB", "18 MiB" or "1G".
std::uint64_t parse_size(std::string_view text);
/// More than nothing and at most a week: "30", "0.5" or "30s".
std::chrono::milliseconds parse_seconds(std::string_view text);
/// "FIRST-LAST", or one port.
PortRange parse_ports(std::string_view text);

/// Nothing if it does not fit in 64 bits.
std::optional<std::uint64_t> product(std::initializer_list<std::uint64_t> factors);

/// The host in a URL, HOST:PORT or HOST, without brackets. The library checks whether it is one.
std::string host_of(std::string_view address);
/// HOST:0 for the host in `address`.
std::string any_port_of(std::string_view address);
/// Whether an engine that advertises `own` is hidden from `other`, which may be another machine.
bool hidden_from(std::string_view own, std::string_view other);

}  // namespace kvferry::tools
