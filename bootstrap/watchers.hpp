// The receivers that wait for rooms, and the answers that they have yet to collect. No I/O and no clock.
#pragma once

#include <list>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "bootstrap/protocol.hpp"

namespace kvferry::bootstrap {

class Watchers {
 public:
  Watchers(std::size_t max_watchers, std::size_t max_watches)
      : max_watchers_(max_watchers), max_watches_(max_watches) {}

  /// A watcher that is new gets the lease `fresh`. Throws Error if there are too many.
  void renew(const std::string& id, LeaseId fresh, Time now);
  /// These two need a watcher that has just been renewed.
  void watch(const std::string& id, RoomId room);
  void forget(const std::string& id, RoomId room);

  /// These answer everyone who waits for the room, and end their wait.
  void answer(const Located& located);
  void answer(const Ended& ended);

  [[nodiscard]] bool awaited(RoomId room) const { return waiting_.contains(room); }
  [[nodiscard]] std::vector<RoomId> awaited() const;

  /// Whether there is something to tell a watcher that believes it holds `lease`.
  [[nodiscard]] bool has_answers(const std::string& id, LeaseId lease) const;
  Answers take_answers(const std::string& id);
  /// The watchers that have got answers since the last call.
  std::set<std::string> take_woken() { return std::exchange(woken_, {}); }

  void expire(Time now);

 private:
  // Lists, because an empty deque costs half a kilobyte and there may be very many watchers.
  struct Watcher {
    std::string id{};
    LeaseId lease = no_lease;
    Time expires{};
    std::set<RoomId> rooms{};
    std::list<Located> found{};
    std::list<Ended> ended{};
  };

  template <class Answer>
  void deliver(const Answer& answer, std::list<Answer> Watcher::* mailbox);
  void unwatch(Watcher& watcher, RoomId room);

  std::size_t max_watchers_;
  std::size_t max_watches_;
  std::size_t watches_ = 0;
  std::unordered_map<std::string, Watcher> watchers_;
  std::unordered_map<RoomId, std::set<Watcher*>> waiting_;
  std::set<std::string> woken_;
};

}  // namespace kvferry::bootstrap
