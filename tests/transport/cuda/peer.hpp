// The other process of a GPU test. It is a program of its own, because CUDA does not survive a fork.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "kvferry/detail/wire.hpp"
#include "support/descriptor.hpp"

namespace kvferry::test {

struct Request {
  enum class Verb : std::uint8_t {
    import,       ///< Adds the next slot, and waits `argument` milliseconds for descriptors.
    read,         ///< Every `argument`th byte of a slot, through the kernel.
    fill,         ///< A slot, with the byte `argument`.
    release,      ///< A slot. The answer is whether its address is still GPU memory.
    count_files,  ///< The answer is how many it has open.
  };

  Verb verb = Verb::import;
  std::uint32_t slot = 0;
  std::uint64_t argument = 0;
  wire::Bytes description{};

  static auto members(auto& self) { return std::tie(self.verb, self.slot, self.argument, self.description); }
};

/// Equal bytes in a row.
struct Stretch {
  std::uint64_t byte = 0;
  std::uint64_t count = 0;

  friend bool operator==(const Stretch&, const Stretch&) = default;
};

struct Reply {
  Outcome outcome{};
  std::uint64_t answer = 0;
  std::vector<Stretch> content{};

  static auto members(auto& self) { return std::tie(self.outcome, self.answer, self.content); }
};

/// The peer's ends of its two sockets.
inline constexpr int peer_requests = 200;
inline constexpr int peer_descriptors = 201;
inline constexpr std::size_t most_message_bytes = 128 << 10;

class Peer {
 public:
  /// `role` is one of those in peer_main.cpp.
  explicit Peer(const std::string& role = "serve");
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  /// Fails the test unless the peer ends well, which on the double means that it leaked nothing.
  ~Peer();

  void send(const Request& request);
  Reply receive();
  Reply ask(const Request& request);
  /// Waits for the end, and gives the exit status, or 128 plus the signal.
  int finish();

  Descriptor descriptors;

 private:
  Descriptor requests_;
  pid_t process_ = 0;
};

}  // namespace kvferry::test
