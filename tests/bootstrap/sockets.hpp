// Bare loopback sockets, for speaking to a server as another program would.
#pragma once

#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <string>

#include "common/catch.hpp"
#include "support/address.hpp"
#include "support/descriptor.hpp"

namespace kvferry::test {

inline Descriptor tcp_socket() { return {socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket"}; }

inline sockaddr_in loopback(std::uint16_t port) {
  return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}};
}

/// Refuses connections, and is kept from everyone but a server that is told to use it.
class ReservedPort {
 public:
  ReservedPort() {
    const int yes = 1;
    sockaddr_in address = loopback(0);
    socklen_t size = sizeof address;
    REQUIRE(setsockopt(socket_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes) == 0);
    REQUIRE(bind(socket_.get(), reinterpret_cast<sockaddr*>(&address), size) == 0);
    REQUIRE(getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &size) == 0);
    address_ = {"127.0.0.1", ntohs(address.sin_port)};
  }

  void accept_and_never_answer() const { REQUIRE(listen(socket_.get(), 16) == 0); }
  [[nodiscard]] const Address& address() const { return address_; }

 private:
  Descriptor socket_ = tcp_socket();
  Address address_;
};

struct Reply {
  int status = 0;
  std::string header{};
  std::string body{};
};

class RawClient {
 public:
  explicit RawClient(std::uint16_t port) {
    const sockaddr_in address = loopback(port);
    const timeval patience{60, 0};
    REQUIRE(setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience) == 0);
    REQUIRE(connect(socket_.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0);
  }

  void send(const std::string& bytes) const {
    REQUIRE(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes));
  }

  /// `request` is such as "GET /health".
  void start(const std::string& request, const std::string& body = "", const std::string& token = "") const {
    send(fmt::format("{} HTTP/1.1\r\nHost: test\r\n{}Content-Length: {}\r\n\r\n{}", request,
                     token.empty() ? "" : "Authorization: Bearer " + token + "\r\n", body.size(), body));
  }

  std::string header() {
    while (!mentions(unread_, "\r\n\r\n")) REQUIRE(receive() > 0);
    return take(unread_.find("\r\n\r\n") + 4);
  }

  Reply reply() {
    const std::string text = header();
    const std::string field = "Content-Length: ";
    const std::size_t length = std::stoul(text.substr(text.find(field) + field.size()));
    while (unread_.size() < length) REQUIRE(receive() > 0);
    return {std::stoi(text.substr(text.find(' '))), text, take(length)};
  }

  Reply ask(const std::string& request, const std::string& body = "", const std::string& token = "") {
    start(request, body, token);
    return reply();
  }

  bool closed_by_server() { return receive() == 0; }

 private:
  ssize_t receive() {
    std::array<char, 4096> bytes{};
    const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), 0);
    if (count > 0) unread_.append(bytes.data(), static_cast<std::size_t>(count));
    return count;
  }

  std::string take(std::size_t count) {
    std::string taken = unread_.substr(0, count);
    unread_.erase(0, count);
    return taken;
  }

  Descriptor socket_ = tcp_socket();
  std::string unread_;
};

}  // namespace kvferry::test
