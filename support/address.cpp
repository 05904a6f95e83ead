#include "support/address.hpp"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <memory>

#include "kvferry/outcome.hpp"
#include "support/text.hpp"

namespace kvferry {
namespace {

bool is_wildcard(const std::string& host) { return host == "0.0.0.0" || host == "::"; }

bool is_host_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
         std::string_view(".-_:%").find(c) != std::string_view::npos;
}

std::optional<std::string> outward_host(int family) {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return std::nullopt;
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(list, freeifaddrs);
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family) continue;
    if ((entry->ifa_flags & IFF_RUNNING) == 0 || (entry->ifa_flags & IFF_LOOPBACK) != 0) continue;
    std::array<char, NI_MAXHOST> host{};
    const socklen_t size = family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
    if (getnameinfo(entry->ifa_addr, size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST) != 0)
      continue;
    if (!std::string_view(host.data()).starts_with("fe80:")) return host.data();
  }
  return std::nullopt;
}

}  // namespace

std::string Address::text() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

Address parse_address(std::string_view text, std::optional<std::uint16_t> default_port) {
  const auto refuse = [&](std::string_view why) {
    return Error(Status::invalid_argument, fmt::format("'{}' is not HOST:PORT: {}", printable(text), why));
  };
  std::string host = trimmed(text);
  std::optional<std::uint16_t> port = default_port;
  const std::size_t colon = host.rfind(':');
  const bool bare_ipv6 = !host.starts_with('[') && host.find(':') != colon;
  if (colon != std::string::npos && !bare_ipv6 && !host.ends_with(']')) {
    const char* const end = host.data() + host.size();
    const auto parsed = std::from_chars(host.data() + colon + 1, end, port.emplace());
    if (parsed.ec != std::errc() || parsed.ptr != end) throw refuse("a port is a number up to 65535");
    host.resize(colon);
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty()) throw refuse("the host is missing");
  if (!std::ranges::all_of(host, is_host_character)) throw refuse("the host is not a name or an IP address");
  if (!port) throw refuse(bare_ipv6 ? "write an IPv6 address as [ADDRESS]:PORT" : "the port is missing");
  return {host, *port};
}

Address advertised_address(const Address& bound, std::string_view advertise) {
  if (!advertise.empty()) {
    Address address = parse_address(advertise, 0);
    if (is_wildcard(address.host)) {
      throw Error(Status::invalid_argument, fmt::format("peers cannot dial the wildcard {}", address.host));
    }
    if (address.port == 0) address.port = bound.port;
    return address;
  }
  if (!is_wildcard(bound.host)) return bound;
  const bool ipv6 = bound.host == "::";
  return {outward_host(ipv6 ? AF_INET6 : AF_INET).value_or(ipv6 ? "::1" : "127.0.0.1"), bound.port};
}

}  // namespace kvferry
