// What every kind of handoff shares. Threads: plain values.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "kvferry/config.hpp"
#include "kvferry/export.hpp"
#include "kvferry/outcome.hpp"

namespace kvferry {

/// One handoff. The router gives the same id to both sides, and does not use it again.
using RoomId = std::uint64_t;
/// The receiver's own name for a list of items that succeed or fail together.
using RequestId = std::uint64_t;

/// A sending rank's place in its node, and where receivers look for it.
struct SenderConfig {
  std::string bootstrap{};  ///< The server's base URL.
  std::string node{};       ///< The same on all ranks of a node. Empty is the server's default node.
  std::uint32_t tp_size = 1;
  std::uint32_t tp_rank = 0;
  std::uint32_t dp_size = 1;
  std::uint32_t dp_rank = 0;  ///< This group serves the rooms with room % dp_size == dp_rank.
  std::string model{};        ///< Must equal the receiver's.
};

/// A room whose source memory is free again.
struct Concluded {
  RoomId room = 0;
  Outcome outcome{};
  Transport transport = Transport::automatic;  ///< `automatic` if no receiver was met.
};

/// The state of every staged request, in staging order. TP ranks reduce `codes` and `landed` by MIN.
struct Poll {
  static constexpr std::int32_t failed = 0;
  static constexpr std::int32_t receiving = 1;
  static constexpr std::int32_t complete = 2;

  std::vector<RequestId> requests{};
  std::vector<std::int32_t> codes{};
  std::vector<std::int32_t> landed{};  ///< How many of the request's leading items have landed.
};

/// That reduction, for ranks that can see each other's polls. Throws Error if their requests differ.
KVFERRY_API Poll agree(Poll mine, const Poll& other);

struct EndedRequest {
  RequestId request = 0;
  Outcome outcome{};
};

}  // namespace kvferry
