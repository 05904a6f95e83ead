#include "bootstrap/directory.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "bootstrap/batches.hpp"

namespace kvferry::bootstrap {
namespace {

bool same_node(const Sender& a, const Sender& b) {
  return a.node == b.node && a.tp_size == b.tp_size && a.dp_size == b.dp_size && a.pp_size == b.pp_size;
}

bool serves(const Sender& sender, RoomId room) { return room % sender.dp_size == sender.dp_rank; }

Outcome taken_by(const Sender& holder, RoomId room) {
  const std::string node = holder.node.empty() ? "" : fmt::format(" of node '{}'", holder.node);
  return {Status::duplicate,
          fmt::format("room {} belongs to the sender at {}{}", room, holder.address, node)};
}

}  // namespace

Directory::Directory(bool embedded, LeaseId seed, const DirectoryLimits& limits)
    : embedded_(embedded), last_lease_(seed), limits_(limits), watchers_(limits.receivers, limits.searches) {}

Directory::Lease& Directory::admit(const Sender& sender, Time now) {
  auto found = leases_.find(sender.id);
  if (found == leases_.end() || *found->second.sender != sender) {
    leave(sender.id);
    // Two engines cannot listen on one address, so the earlier one is gone.
    if (const auto earlier = ids_by_address_.extract(sender.address)) leave(earlier.mapped());
    if (leases_.size() >= limits_.senders) {
      throw Error(Status::unavailable, fmt::format("the server already has {} senders", limits_.senders));
    }
    found = leases_.emplace(sender.id, Lease{std::make_shared<const Sender>(sender), ++last_lease_}).first;
    ids_by_address_[sender.address] = sender.id;
  }
  Lease& lease = found->second;
  lease.expires = now + lease_time;
  if (embedded_ && !lease.owner) offer_ownership(lease);
  return lease;
}

void Directory::offer_ownership(Lease& lease) {
  const Sender& sender = *lease.sender;
  if (!owners_.empty() && !same_node(*owners_.begin()->second->sender, sender)) return;
  if (!owners_.try_emplace({sender.dp_rank, sender.group_rank()}, &lease).second) return;
  lease.owner = true;
  lease.id = ++last_lease_;
  woken_.insert(sender.id);
  if (owners_.size() < sender.group_size() * sender.dp_size) return;
  every_room_.resize(sender.dp_size, {.pp_size = sender.pp_size});
  for (const auto& [rank, owner] : owners_) every_room_[rank.first].ranks.push_back(owner->sender->address);
  for (const RoomId room : watchers_.awaited()) answer_watchers(room);
}

void Directory::leave(const std::string& id) {
  const auto entry = leases_.extract(id);
  if (entry.empty()) return;
  const Lease& lease = entry.mapped();
  ids_by_address_.erase(lease.sender->address);
  if (lease.owner) {
    owners_.erase({lease.sender->dp_rank, lease.sender->group_rank()});
    every_room_.clear();
  }
  for (const RoomId room : lease.rooms) {
    std::erase_if(open_.at(room), [&](const Claim& claim) { return claim.sender == lease.sender; });
    erase_if_unheld(room);
  }
}

void Directory::erase_if_unheld(RoomId room) {
  const auto found = open_.find(room);
  if (found != open_.end() && std::ranges::all_of(found->second, &Claim::landed)) open_.erase(found);
}

void Directory::renew(const Renewal& renewal, Time now) {
  Lease& lease = admit(renewal.sender, now);
  if (!lease.owner || lease.id == renewal.lease) return;
  // Owners do not claim, so one that is new or has missed a reply gets all that is remembered.
  lease.news.clear();
  for (const Due& due : outcomes_by_age_) {
    if (serves(*lease.sender, due.room)) tell(lease, {due.room, outcomes_.at(due.room)});
  }
}

Endings Directory::update(const Update& update, Time now) {
  Lease& lease = admit(update.sender, now);
  Endings refused;
  for (const RoomId room : update.claim) {
    if (auto refusal = claim(lease, room)) refused.ended.push_back({room, std::move(*refusal)});
    answer_watchers(room);
  }
  for (const Ended& ended : update.release) release(lease, ended, now);
  return refused;
}

std::optional<Outcome> Directory::claim(Lease& lease, RoomId room) {
  const Sender& sender = *lease.sender;
  if (lease.owner) return std::nullopt;
  if (embedded_) {
    const auto rival = owners_.find({sender.dp_rank, sender.group_rank()});
    Outcome refusal = taken_by(*(rival != owners_.end() ? rival : owners_.begin())->second->sender, room);
    refusal.reason += ", as does every room of this embedded bootstrap server";
    return refusal;
  }
  if (auto outcome = outcome_for_latecomer(room)) return outcome;
  if (open_.size() >= limits_.open_rooms && !open_.contains(room)) {
    return Outcome{Status::too_large,
                   fmt::format("the bootstrap server already has {} open rooms", limits_.open_rooms)};
  }
  Claims& claims = open_[room];
  for (const Claim& claim : claims) {
    const Sender& holder = *claim.sender;
    if (holder == sender) return std::nullopt;
    if (!same_node(holder, sender) || holder.dp_rank != sender.dp_rank ||
        holder.group_rank() == sender.group_rank()) {
      return taken_by(holder, room);
    }
  }
  claims.push_back({lease.sender});
  lease.rooms.insert(room);
  return std::nullopt;
}

void Directory::release(Lease& lease, const Ended& ended, Time now) {
  // Only a sender that has the room, or could have it, has a say in how it ends.
  if (claim(lease, ended.room)) return;
  if (!ended.outcome.landed()) return end(ended, &lease, now);
  if (lease.rooms.erase(ended.room) == 0) return;
  Claims& claims = open_.at(ended.room);
  std::ranges::find(claims, lease.sender, &Claim::sender)->landed = true;
  if (!std::ranges::all_of(claims, &Claim::landed)) return answer_watchers(ended.room);
  if (claims.size() == lease.sender->group_size()) return end({ended.room}, &lease, now);
  unheld_.push_back({now + outcome_lifetime, ended.room});
}

void Directory::abandon(const Endings& endings, Time now) {
  for (const Ended& ended : endings.ended) end(ended, nullptr, now);
}

void Directory::end(const Ended& ended, const Lease* cause, Time now) {
  if (!outcomes_.try_emplace(ended.room, ended.outcome).second) return;
  outcomes_by_age_.push_back({now + outcome_lifetime, ended.room});
  if (outcomes_.size() > limits_.outcomes) forget_oldest_outcome();
  if (const auto entry = open_.extract(ended.room)) {
    for (const Claim& claim : entry.mapped()) {
      if (claim.landed) continue;
      Lease& lease = leases_.at(claim.sender->id);
      lease.rooms.erase(ended.room);
      if (&lease != cause) tell(lease, ended);
    }
  }
  for (const auto& [rank, owner] : owners_) {
    if (owner != cause && serves(*owner->sender, ended.room)) tell(*owner, ended);
  }
  answer_watchers(ended.room);
}

void Directory::tell(Lease& lease, const Ended& ended) {
  if (lease.news.size() >= limits_.outcomes) lease.news.pop_front();
  lease.news.push_back(ended);
  woken_.insert(lease.sender->id);
}

bool Directory::has_news(const std::string& id, LeaseId lease) const {
  const auto found = leases_.find(id);
  return found == leases_.end() || found->second.id != lease || !found->second.news.empty();
}

News Directory::take_news(const std::string& id) {
  const auto found = leases_.find(id);
  if (found == leases_.end()) return {};
  Lease& lease = found->second;
  return {lease.id, lease.owner, take_batch(lease.news)};
}

void Directory::search(const Search& search, Time now) {
  watchers_.renew(search.id, ++last_lease_, now);
  for (const RoomId room : search.forget) watchers_.forget(search.id, room);
  for (const RoomId room : search.rooms) {
    watchers_.watch(search.id, room);
    answer_watchers(room);
  }
}

void Directory::answer_watchers(RoomId room) {
  if (!watchers_.awaited(room)) return;
  if (auto outcome = outcome_for_latecomer(room)) return watchers_.answer(Ended{room, std::move(*outcome)});
  if (!every_room_.empty()) return watchers_.answer(Located{room, every_room_[room % every_room_.size()]});
  const auto found = open_.find(room);
  if (found == open_.end() || found->second.size() < found->second.front().sender->group_size()) return;
  Group senders{std::vector<std::string>(found->second.size()), found->second.front().sender->pp_size};
  for (const Claim& claim : found->second) senders.ranks[claim.sender->group_rank()] = claim.sender->address;
  watchers_.answer(Located{room, std::move(senders)});
}

Answers Directory::take_answers(const std::string& id) {
  Answers answers = watchers_.take_answers(id);
  answers.every_room = every_room_;
  return answers;
}

std::optional<Outcome> Directory::outcome_for_latecomer(RoomId room) const {
  const auto found = outcomes_.find(room);
  if (found == outcomes_.end()) return std::nullopt;
  if (!found->second.landed()) return found->second;
  return Outcome{Status::duplicate, fmt::format("room {} has already landed; room ids are used once", room)};
}

std::optional<Node> Directory::node(const std::string& name) const {
  std::map<LeaseId, const Sender*> oldest_first;
  for (const auto& [id, lease] : leases_) {
    if (lease.sender->node == name) oldest_first.emplace(lease.id, lease.sender.get());
  }
  if (oldest_first.empty()) return std::nullopt;
  const Sender& first = *oldest_first.begin()->second;
  Node node{{first.group_size() * first.dp_size, first.dp_size, first.pp_size}};
  for (const auto& [id, sender] : oldest_first) {
    if (!same_node(*sender, first)) continue;
    node.ranks.try_emplace({sender->dp_rank, sender->group_rank()}, parse_address(sender->address));
  }
  return node;
}

void Directory::forget_oldest_outcome() {
  outcomes_.erase(outcomes_by_age_.front().room);
  outcomes_by_age_.pop_front();
}

void Directory::expire(Time now) {
  for (auto next = leases_.begin(); next != leases_.end();) {
    const auto& [id, lease] = *next++;
    if (lease.expires <= now) leave(id);
  }
  for (; !unheld_.empty() && unheld_.front().time <= now; unheld_.pop_front()) {
    erase_if_unheld(unheld_.front().room);
  }
  while (!outcomes_by_age_.empty() && outcomes_by_age_.front().time <= now) forget_oldest_outcome();
  watchers_.expire(now);
}

}  // namespace kvferry::bootstrap
