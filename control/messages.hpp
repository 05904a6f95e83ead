// The room protocol. Times cross the wire as durations, because clocks differ.
#pragma once

#include <chrono>
#include <cstdint>
#include <variant>

#include "kvferry/detail/grant.hpp"
#include "kvferry/detail/wire.hpp"
#include "kvferry/room.hpp"

namespace kvferry::control {

/// The receiving ranks that one sender serves: the same TP ranks of every PP stage. A rank's number is
/// stage x tp_size + TP rank.
struct Fanout {
  static constexpr std::uint32_t max_size = 4096;

  std::uint32_t first = 0;
  std::uint32_t count = 1;
  std::uint32_t tp_size = 1;
  std::uint32_t stages = 1;

  [[nodiscard]] std::uint64_t size() const { return std::uint64_t{count} * stages; }
  [[nodiscard]] std::uint32_t rank(std::uint32_t index) const {
    return index / count * tp_size + first + index % count;
  }
  [[nodiscard]] bool contains(std::uint32_t rank) const {
    return std::uint64_t{first} + count <= tp_size && tp_size > 0 && rank / tp_size < stages &&
           rank % tp_size - first < count;
  }
  friend bool operator==(const Fanout&, const Fanout&) = default;
};

struct SenderSizes {
  std::uint32_t tp_size = 1;
  std::uint32_t pp_size = 1;

  friend bool operator==(const SenderSizes&, const SenderSizes&) = default;
};

/// A sender's place in its DP group.
struct SenderPlace {
  std::uint32_t rank = 0;  ///< PP stage x tp_size + TP rank.
  SenderSizes sizes{};

  friend bool operator==(const SenderPlace&, const SenderPlace&) = default;
};

/// The first byte of a receiver's terms.
enum class Cargo : std::uint8_t { embeddings, kv };

/// How long one side will still wait.
struct Patience {
  std::uint64_t milliseconds = 0;

  static Patience until(Clock::time_point deadline, Clock::time_point now) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(std::max(deadline, now) - now);
    return {static_cast<std::uint64_t>(left.count())};
  }
  [[nodiscard]] Clock::time_point deadline(Clock::time_point now) const {
    constexpr std::uint64_t never = std::uint64_t{1} << 40U;
    return now + std::chrono::milliseconds(std::min(milliseconds, never));
  }
};

/// Receiver to sender. Without terms it only announces a rank that has no space yet.
struct Ask {
  static constexpr std::size_t max_terms_bytes = 32 << 20;

  RoomId room = 0;
  WindowId window = no_window;  ///< Names this rank's part in the room from here on.
  std::uint32_t rank = 0;
  Fanout fanout{};
  Patience patience{};
  wire::Bytes terms{};   ///< The layout and the grant, which only the plan understands.
  SenderPlace sender{};  ///< Whom it is meant for. After a restart, another rank may have that one's address.

  static auto members(auto& self) {
    return std::tie(self.room, self.window, self.rank, self.fanout, self.patience, self.terms, self.sender);
  }
};

/// Receiver to sender: this rank has given up.
struct Stop {
  RoomId room = 0;
  WindowId window = no_window;
  Outcome outcome{};
  bool wants_drained = false;

  static auto members(auto& self) {
    return std::tie(self.room, self.window, self.outcome, self.wants_drained);
  }
};

/// Sender to receiver, when a room is slow: it now waits for something else, so a new deadline applies.
struct Progress {
  WindowId window = no_window;
  Patience patience{};
  Awaiting awaiting = Awaiting::bytes;

  static auto members(auto& self) { return std::tie(self.window, self.patience, self.awaiting); }
};

/// Sender to receiver: the room has failed. Success needs no message but the answer to each write.
struct Ended {
  WindowId window = no_window;
  Outcome outcome{};

  static auto members(auto& self) { return std::tie(self.window, self.outcome); }
};

/// Sender to receiver: none of its writes into this window is still under way, and none will start.
struct Drained {
  WindowId window = no_window;
};

/// The order crosses the wire.
using Message = std::variant<Ask, Stop, Progress, Ended, Drained>;

inline bool is_for_sender(const Message& message) {
  return std::holds_alternative<Ask>(message) || std::holds_alternative<Stop>(message);
}

/// A peer's word that a room has failed, which must not read as success.
inline Outcome as_failure(Outcome outcome) {
  if (outcome.landed()) outcome.status = Status::failed;
  return outcome;
}

}  // namespace kvferry::control
