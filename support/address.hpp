#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace kvferry {

struct Address {
  std::string host;  ///< A name or a bare IP address.
  std::uint16_t port = 0;

  /// HOST:PORT, with brackets around an IPv6 host.
  [[nodiscard]] std::string text() const;
  friend bool operator==(const Address&, const Address&) = default;
};

/// Takes HOST:PORT and [IPV6]:PORT, and with `default_port` a host alone. Throws Error.
Address parse_address(std::string_view text, std::optional<std::uint16_t> default_port = std::nullopt);

/// What peers should dial to reach a listener: `advertise` if given, and never a wildcard. Throws Error.
Address advertised_address(const Address& bound, std::string_view advertise);

}  // namespace kvferry
