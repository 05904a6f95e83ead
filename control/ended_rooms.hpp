#pragma once

#include <deque>
#include <unordered_map>

#include "kvferry/detail/grant.hpp"
#include "kvferry/room.hpp"

namespace kvferry::control {

/// Remembers how rooms ended, so that a latecomer learns it at once. Capped, and expiring.
class EndedRooms {
 public:
  static constexpr std::size_t capacity = 1 << 16;
  static constexpr std::chrono::seconds lifetime{120};

  struct Entry {
    Outcome outcome;
    bool begun = false;
  };

  void add(RoomId room, Entry entry, Clock::time_point now) {
    if (by_age_.size() == capacity) forget_oldest();
    if (entries_.emplace(room, std::move(entry)).second) by_age_.emplace_back(now + lifetime, room);
  }

  Entry* find(RoomId room) {
    const auto found = entries_.find(room);
    return found == entries_.end() ? nullptr : &found->second;
  }

  void expire(Clock::time_point now) {
    while (!by_age_.empty() && by_age_.front().first <= now) forget_oldest();
  }

 private:
  void forget_oldest() {
    entries_.erase(by_age_.front().second);
    by_age_.pop_front();
  }

  std::unordered_map<RoomId, Entry> entries_;
  std::deque<std::pair<Clock::time_point, RoomId>> by_age_;
};

}  // namespace kvferry::control
