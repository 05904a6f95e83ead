// The messages of /route, /rooms and /groups, their JSON form and their limits. docs/bootstrap.md shows them.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "bootstrap/client.hpp"
#include "kvferry/room.hpp"
#include "support/address.hpp"

namespace kvferry::bootstrap {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;

/// The bearer token is the secret's proof of this.
constexpr std::string_view token_label = "kvferry bootstrap token";

constexpr std::chrono::seconds lease_time{10};
/// A long-poll with nothing to say is answered after this, so a lease survives one lost renewal.
constexpr std::chrono::seconds hold_time{3};

/// For each list in a message. With the longest reasons, fully escaped, a body stays under its limit.
constexpr std::size_t max_rooms_per_message = 512;
constexpr std::size_t max_reason_bytes = 1024;
constexpr std::size_t max_name_bytes = 256;
constexpr std::uint32_t max_ranks = 4096;
constexpr int max_json_depth = 16;

/// Changes whenever the server has forgotten a client, which must then tell it everything again.
using LeaseId = std::uint64_t;
constexpr LeaseId no_lease = 0;

struct Sender {
  std::string id{};  ///< Random, so that a restart on the same address is a new sender.
  std::string address{};
  std::string node{};
  std::uint32_t tp_size = 1;
  std::uint32_t tp_rank = 0;
  std::uint32_t dp_size = 1;
  std::uint32_t dp_rank = 0;
  std::uint32_t pp_size = 1;
  std::uint32_t pp_rank = 0;

  [[nodiscard]] std::uint32_t group_size() const { return pp_size * tp_size; }
  [[nodiscard]] std::uint32_t group_rank() const { return pp_rank * tp_size + tp_rank; }
  friend bool operator==(const Sender&, const Sender&) = default;
};

struct Ended {
  RoomId room = 0;
  Outcome outcome{};

  friend bool operator==(const Ended&, const Ended&) = default;
};

struct Located {
  RoomId room = 0;
  Group senders{};

  friend bool operator==(const Located&, const Located&) = default;
};

/// POST /rooms
struct Update {
  Sender sender{};
  std::vector<RoomId> claim{};
  std::vector<Ended> release{};
};

/// POST /rooms/renew
struct Renewal {
  Sender sender{};
  LeaseId lease = no_lease;
};

/// POST /rooms/find
struct Search {
  std::string id{};
  LeaseId lease = no_lease;
  std::vector<RoomId> rooms{};
  std::vector<RoomId> forget{};
  bool wait = false;
};

/// The body of POST /rooms/abandon, and the reply to an Update.
struct Endings {
  std::vector<Ended> ended{};
};

/// The reply to a Renewal.
struct News {
  LeaseId lease = no_lease;
  bool owner = false;  ///< The server is embedded in this sender's node, so claims are needless.
  std::vector<Ended> ended{};
};

/// The reply to a Search.
struct Answers {
  LeaseId lease = no_lease;
  std::vector<Located> found{};
  std::vector<Ended> ended{};
  std::vector<Group> every_room{};  ///< From an embedded server: its node's DP groups.
};

/// What all ranks of a node say to /route.
struct NodeFacts {
  std::uint32_t world_size = 1;
  std::uint32_t dp_size = 1;
  std::uint32_t pp_size = 1;
  std::string cache = "{}";  ///< A JSON object with the KV cache's description, which is only repeated.
};

/// PUT /route
struct Registration {
  std::string node{};
  NodeFacts facts{};
  std::uint32_t engine_rank = 0;
  std::optional<Address> address{};  ///< Only the role "Prefill" has one.
};

/// POST /groups
struct Attendance {
  static constexpr std::size_t max_card_bytes = 1024;

  std::string group{};
  std::uint32_t size = 1;
  std::uint32_t rank = 0;
  std::string card{};  ///< What the other ranks need to know of this one.
};

/// The reply to an Attendance. One of the lists is empty.
struct Roll {
  std::vector<std::string> cards{};
  std::vector<std::uint32_t> missing{};
};

/// Bytes that are not UTF-8 become U+FFFD.
std::string encode(const Update& update);
std::string encode(const Renewal& renewal);
std::string encode(const Search& search);
std::string encode(const Endings& endings);
std::string encode(const News& news);
std::string encode(const Answers& answers);
std::string encode(const Attendance& attendance);
std::string encode(const Roll& roll);
std::string encode_sizes(const std::optional<NodeFacts>& facts);
std::string encode_route(const Address& address);

/// Ignores fields that it does not know. Throws Error, naming the field or the limit.
template <class Message>
Message decode(std::string_view body);

/// With the reason cut to its limit.
Outcome clipped(const Outcome& outcome);

}  // namespace kvferry::bootstrap
