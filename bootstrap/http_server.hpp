// An HTTP/1.1 server that knows nothing of what it serves. Handlers and ticks all run on its one thread.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "support/address.hpp"

namespace kvferry::bootstrap {

struct Request {
  std::map<std::string, std::string> query{};
  std::string authorization{};
  std::string body{};
  std::string client{};  ///< Its IP address.
  std::chrono::steady_clock::time_point time{};
};

struct Response {
  unsigned status = 200;
  std::string body{};
  std::string content_type = "text/plain; charset=utf-8";
  std::vector<std::pair<std::string, std::string>> headers{};
};

/// A request that awaits its response. To answer later, keep a weak pointer.
class Exchange {
 public:
  virtual ~Exchange() = default;

  /// Once for each request.
  virtual void respond(Response response) = 0;
  /// Runs `action` when the connection is lost, also after the response unless the client said that it would
  /// close. It replaces the connection's earlier action.
  virtual void on_hang_up(std::function<void()> action) = 0;
};

/// An Error that it throws becomes the response: 413 for too_large, 503 for unavailable, else 400.
using Handler = std::function<void(const Request&, const std::shared_ptr<Exchange>&)>;
/// By path and method.
using Handlers = std::map<std::string, std::map<std::string, Handler>>;

struct HttpLimits {
  std::size_t connections = 32768;
  std::uint32_t header_bytes = 8192;
  std::size_t body_bytes = std::size_t{4} << 20;
  /// For a connection's first header, for a body, and for taking a response.
  std::chrono::milliseconds slow = std::chrono::seconds(10);
  /// From a response to the end of the next header.
  std::chrono::milliseconds idle = std::chrono::seconds(30);
};

class HttpServer {
 public:
  /// Runs a few times a second.
  using Tick = std::function<void(std::chrono::steady_clock::time_point)>;

  /// Returns once it is listening. Throws Error.
  HttpServer(const Address& listen, Handlers handlers, Tick on_tick, const HttpLimits& limits = {});
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();

  [[nodiscard]] const Address& bound() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvferry::bootstrap
