// The two sides' use of bootstrap servers. No call here waits for HTTP. Each object has a thread of its
// own, on which callbacks run with no lock held; none runs after the destructor has returned, so a
// callback must not destroy its own object.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/room.hpp"
#include "support/address.hpp"
#include "support/secret.hpp"

namespace kvferry::bootstrap {

/// Takes "http://HOST:PORT", also without the scheme or with a final slash. Throws Error.
Address parse_url(std::string_view url);

/// The engines that send a room: those of one DP group, by PP stage and then by TP rank.
struct Group {
  std::vector<std::string> ranks{};
  std::uint32_t pp_size = 1;

  friend bool operator==(const Group&, const Group&) = default;
};

/// Makes one sending rank findable, and keeps it so when the server starts late or restarts empty.
class Publisher {
 public:
  /// A room cannot go ahead: another sender has it, its receiver gave up before the two met, or the server
  /// refused our secret. On an embedded server this may name a room that was never claimed, and may
  /// name it again after a reconnection.
  using RoomEnded = std::function<void(RoomId, Outcome)>;

  /// `address` is the rank's engine. Throws Error for a malformed URL, a bad rank or too long a name.
  Publisher(const SenderConfig& config, const Address& address, const Secret& secret, RoomEnded on_ended);
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;
  /// Takes up to a second to deliver the outcomes that are still queued.
  ~Publisher();

  void claim(RoomId room);
  /// Ends a claim, and leaves the outcome for latecomers. Does nothing for a room that is not claimed.
  void release(RoomId room, const Outcome& outcome);
  /// Why the server cannot be reached just now, or nothing.
  [[nodiscard]] std::string trouble() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Finds the senders of rooms, at any number of servers, which need not be up yet.
class Locator {
 public:
  using Senders = std::shared_ptr<const Group>;
  /// Names one search. The caller chooses it, and several may be for one room.
  using Ticket = std::uint64_t;
  /// Null senders mean that the room has already ended, with that outcome, which is never `landed`.
  using Found = std::function<void(Ticket, Senders, Outcome)>;

  Locator(const Secret& secret, Found on_found);
  Locator(const Locator&) = delete;
  Locator& operator=(const Locator&) = delete;
  /// Takes up to a second to deliver the outcomes that are still queued.
  ~Locator();

  /// The warm path: the senders, if the server is known to be embedded. Otherwise null.
  [[nodiscard]] Senders cached(const Address& server, RoomId room) const;
  void forget(const Address& server);
  /// Searches until there is an answer, or until abandon(). It does not use the cache.
  void locate(Ticket ticket, const Address& server, RoomId room);
  /// The senders found could not be reached: drops the cache, and searches again after a short pause.
  void locate_again(Ticket ticket, const Address& server, RoomId room);
  /// Stops the search, if there is one, and leaves the outcome for the room's senders, unless it is
  /// `landed` or `duplicate`.
  void abandon(Ticket ticket, const Address& server, RoomId room, const Outcome& outcome);
  /// Why the server cannot be reached just now, or nothing.
  [[nodiscard]] std::string trouble(const Address& server) const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvferry::bootstrap
