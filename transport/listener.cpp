#include "transport/listener.hpp"

#include <fmt/core.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <memory>

#include "kvferry/outcome.hpp"
#include "support/secret.hpp"

namespace kvferry {
namespace {

std::optional<Listener> try_listen(const Address& address) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &found)) {
    throw Error(Status::invalid_argument,
                fmt::format("cannot listen on {}: {}", address.text(), gai_strerror(error)));
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  Listener listener{make_socket(found->ai_family), found->ai_family};
  const int socket = listener.socket.get();
  const int on = 1;
  setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  if (bind(socket, found->ai_addr, found->ai_addrlen) != 0 || listen(socket, SOMAXCONN) != 0) {
    if (errno == EADDRINUSE) return std::nullopt;
    throw_errno("listen on " + address.text());
  }
  sockaddr_in6 bound{};
  socklen_t size = sizeof bound;
  std::array<char, NI_MAXHOST> host{};
  getsockname(socket, reinterpret_cast<sockaddr*>(&bound), &size);
  getnameinfo(reinterpret_cast<sockaddr*>(&bound), size, host.data(), host.size(), nullptr, 0,
              NI_NUMERICHOST);
  listener.bound = {host.data(), ntohs(bound.sin6_port)};  // The port is in the same place for IPv4.
  return listener;
}

}  // namespace

Descriptor make_socket(int family) {
  return {socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), "make a socket"};
}

Listener listen_on_tcp(const EngineConfig& config) {
  const Address address = parse_address(config.listen, 0);
  const bool ranged = address.port == 0 && config.ports;
  const PortRange range = ranged ? *config.ports : PortRange{address.port, address.port};
  if (ranged && (range.first == 0 || range.first > range.last)) {
    throw Error(Status::invalid_argument,
                fmt::format("{} to {} is not a range of ports", range.first, range.last));
  }
  // From a random one on, so that a restarted rank is unlikely to get what was another's address.
  const std::uint64_t count = range.last - range.first + 1;
  for (std::uint64_t start = random_number() % count, tried = 0; tried < count; ++tried) {
    const std::uint64_t port = range.first + (start + tried) % count;
    if (auto listener = try_listen({address.host, static_cast<std::uint16_t>(port)}))
      return std::move(*listener);
  }
  throw Error(Status::unavailable,
              ranged
                  ? fmt::format("ports {} to {} on {} are all in use", range.first, range.last, address.host)
                  : fmt::format("cannot listen on {}: the address is in use", address.text()));
}

Listener listen_on_this_host(const std::string& name) {
  Listener listener{make_socket(AF_UNIX), AF_UNIX};
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t size =
      offsetof(sockaddr_un, sun_path) + name.copy(address.sun_path, sizeof address.sun_path);
  if (bind(listener.socket.get(), reinterpret_cast<sockaddr*>(&address), static_cast<socklen_t>(size)) != 0 ||
      listen(listener.socket.get(), SOMAXCONN) != 0) {
    throw_errno("listen for peers on this host");
  }
  return listener;
}

}  // namespace kvferry
