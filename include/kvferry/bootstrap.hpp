// The HTTP server at which senders and receivers meet. Threads: any; it serves on a thread of its own.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "kvferry/export.hpp"

namespace kvferry {

struct BootstrapConfig {
  std::string listen = "127.0.0.1:8998";  ///< HOST:PORT. Port 0 takes a free one.
  std::string advertise{};                ///< HOST or HOST:PORT for url(), if not the listening one.
  /// The server belongs to one encode node and answers "every room is mine". Receivers cache that, so warm
  /// handoffs use no HTTP. Otherwise any number of nodes share it, and claim their rooms one by one.
  bool embedded = false;
  std::string secret{};  ///< As in EngineConfig.
};

class KVFERRY_API BootstrapServer {
 public:
  /// Returns once it is listening. Throws Error.
  explicit BootstrapServer(const BootstrapConfig& config = {});
  BootstrapServer(const BootstrapServer&) = delete;
  BootstrapServer& operator=(const BootstrapServer&) = delete;
  ~BootstrapServer();

  [[nodiscard]] std::uint16_t port() const;
  /// Such as "http://127.0.0.1:8998".
  [[nodiscard]] std::string url() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// What requests that change the server's state send as "Authorization: Bearer TOKEN". It is derived from
/// the secret (empty: as in EngineConfig) and does not reveal it. Throws Error.
KVFERRY_API std::string bootstrap_token(const std::string& secret = {});

}  // namespace kvferry
