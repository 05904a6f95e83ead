#include "bootstrap/watchers.hpp"

#include <fmt/core.h>

#include "bootstrap/batches.hpp"

namespace kvferry::bootstrap {

void Watchers::renew(const std::string& id, LeaseId fresh, Time now) {
  if (watchers_.size() >= max_watchers_ && !watchers_.contains(id)) {
    throw Error(Status::unavailable, fmt::format("the server already has {} receivers", max_watchers_));
  }
  watchers_.try_emplace(id, Watcher{id, fresh}).first->second.expires = now + lease_time;
}

void Watchers::watch(const std::string& id, RoomId room) {
  Watcher& watcher = watchers_.at(id);
  if (watcher.rooms.contains(room)) return;
  if (watches_ >= max_watches_) {
    const auto reason = fmt::format("the bootstrap server already has {} searches", max_watches_);
    watcher.ended.push_back({room, {Status::too_large, reason}});
    return;
  }
  watcher.rooms.insert(room);
  waiting_[room].insert(&watcher);
  ++watches_;
}

void Watchers::forget(const std::string& id, RoomId room) { unwatch(watchers_.at(id), room); }

void Watchers::unwatch(Watcher& watcher, RoomId room) {
  if (watcher.rooms.erase(room) == 0) return;
  const auto waiting = waiting_.find(room);
  waiting->second.erase(&watcher);
  if (waiting->second.empty()) waiting_.erase(waiting);
  --watches_;
}

template <class Answer>
void Watchers::deliver(const Answer& answer, std::list<Answer> Watcher::* mailbox) {
  const auto waiting = waiting_.extract(answer.room);
  if (waiting.empty()) return;
  for (Watcher* watcher : waiting.mapped()) {
    watcher->rooms.erase(answer.room);
    (watcher->*mailbox).push_back(answer);
    woken_.insert(watcher->id);
    --watches_;
  }
}

void Watchers::answer(const Located& located) { deliver(located, &Watcher::found); }
void Watchers::answer(const Ended& ended) { deliver(ended, &Watcher::ended); }

std::vector<RoomId> Watchers::awaited() const {
  std::vector<RoomId> rooms;
  rooms.reserve(waiting_.size());
  for (const auto& [room, watchers] : waiting_) rooms.push_back(room);
  return rooms;
}

bool Watchers::has_answers(const std::string& id, LeaseId lease) const {
  const auto found = watchers_.find(id);
  if (found == watchers_.end()) return true;
  const Watcher& watcher = found->second;
  return watcher.lease != lease || !watcher.found.empty() || !watcher.ended.empty();
}

Answers Watchers::take_answers(const std::string& id) {
  const auto found = watchers_.find(id);
  if (found == watchers_.end()) return {};
  Watcher& watcher = found->second;
  return {watcher.lease, take_batch(watcher.found), take_batch(watcher.ended)};
}

void Watchers::expire(Time now) {
  for (auto next = watchers_.begin(); next != watchers_.end();) {
    const auto entry = next++;
    Watcher& watcher = entry->second;
    if (watcher.expires > now) continue;
    while (!watcher.rooms.empty()) unwatch(watcher, *watcher.rooms.begin());
    watchers_.erase(entry);
  }
}

}  // namespace kvferry::bootstrap
