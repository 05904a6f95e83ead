#include "control/sending_rooms.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "control/require.hpp"

namespace kvferry::control {
namespace {

std::string name_ranks(std::span<const std::uint32_t> ranks) {
  constexpr std::size_t most = 32;
  return fmt::format("{} {}{}", ranks.size() == 1 ? "rank" : "ranks",
                     fmt::join(ranks.first(std::min(ranks.size(), most)), ", "),
                     ranks.size() > most ? ", ..." : "");
}

}  // namespace

SendingRooms::Receiver* SendingRooms::Room::find(LinkId link, WindowId window) {
  const auto found = std::ranges::find_if(receivers, [&](const Receiver& receiver) {
    return receiver.link == link && receiver.ask.window == window;
  });
  return found == receivers.end() ? nullptr : &*found;
}

bool SendingRooms::Room::everyone_came() const {
  return !receivers.empty() && receivers.size() == receivers.front().ask.fanout.size();
}

bool SendingRooms::Room::everyone_asked() const {
  return everyone_came() && std::ranges::all_of(receivers, &Receiver::has_asked);
}

bool SendingRooms::Room::writing() const { return std::ranges::any_of(receivers, &Receiver::open_writes); }

Awaiting SendingRooms::Room::awaiting() const {
  if (failure) return Awaiting::stop;
  if (!everyone_came()) return Awaiting::other_side;
  if (!everyone_asked()) return Awaiting::space;
  return writing() ? Awaiting::bytes : Awaiting::data;
}

// The receivers' deadlines are kept here too, because only we know who is missing. Waiting for space is for
// those who have none to limit.
Clock::time_point SendingRooms::Room::next_deadline() const {
  if (written_chunks > 0) return deadline;
  const bool for_space = awaiting() == Awaiting::space;
  Clock::time_point next = for_space ? Clock::time_point::max() : deadline;
  for (const Receiver& receiver : receivers) {
    if (!for_space || !receiver.has_asked()) next = std::min(next, receiver.deadline);
  }
  return next;
}

std::vector<OpenRoom> SendingRooms::open_rooms() const {
  std::vector<OpenRoom> open;
  for (const auto& [id, room] : rooms_) {
    if (room.begun) open.push_back({id, room.awaiting()});
  }
  std::ranges::sort(open, {}, &OpenRoom::room);
  return open;
}

SendingRooms::SendingRooms(SenderConfig config, const Deadlines& deadlines, Actions& actions)
    : config_(std::move(config)), deadlines_(deadlines), actions_(actions) {
  require(config_.tp_rank < config_.tp_size && config_.dp_rank < config_.dp_size,
          "tp_rank {} must be below tp_size {}, and dp_rank {} below dp_size {}", config_.tp_rank,
          config_.tp_size, config_.dp_rank, config_.dp_size);
}

bool SendingRooms::begin(RoomId id, Clock::time_point now) {
  require(id % config_.dp_size == config_.dp_rank,
          "room {} belongs to DP group {}, and this sender is in group {}", id, id % config_.dp_size,
          config_.dp_rank);
  if (EndedRooms::Entry* ended = ended_.find(id)) {
    if (std::exchange(ended->begun, true)) return false;
    concluded_.push_back({id, ended->outcome});
    actions_.emplace_back(Release{id, ended->outcome});
    return true;
  }
  if (begun_rooms_ >= max_open_rooms) {
    throw Error(Status::too_large, fmt::format("a sender holds at most {} open rooms", max_open_rooms));
  }
  Room& room = rooms_[id];
  if (std::exchange(room.begun, true)) return false;
  ++begun_rooms_;
  room.deadline = now + deadlines_.peer;
  actions_.emplace_back(Claim{id});
  return true;
}

void SendingRooms::send(RoomId id, Chunk chunk, Clock::time_point now) {
  const auto entry = rooms_.find(id);
  if (entry == rooms_.end() || !entry->second.begun) {
    if (const EndedRooms::Entry* ended = ended_.find(id); ended != nullptr && ended->begun) return;
    if (std::ranges::count(concluded_, id, &Concluded::room) > 0) return;
    throw Error(Status::invalid_argument, fmt::format("room {} has not been begun", id));
  }
  Room& room = entry->second;
  if (room.failure) return;
  if (room.has_last_chunk)
    throw Error(Status::invalid_argument, fmt::format("room {} already has all its data", id));
  if (room.written_chunks + room.unwritten.size() == max_chunks) {
    throw Error(Status::too_large, fmt::format("a room has at most {} chunks", max_chunks));
  }
  room.has_last_chunk = chunk.last;
  room.unwritten.push_back(std::move(chunk));
  write_what_is_ready(entry, now);
}

void SendingRooms::fail(RoomId id, const Outcome& outcome, Clock::time_point now) {
  if (const auto entry = rooms_.find(id); entry != rooms_.end() && entry->second.begun)
    fail(entry, outcome, now);
}

void SendingRooms::fail_all(const Outcome& outcome, Clock::time_point now) {
  for (auto entry = rooms_.begin(); entry != rooms_.end();) fail(entry++, outcome, now);
}

std::optional<Outcome> SendingRooms::misdirection(const Ask& ask) const {
  const SenderPlace place{config_.pp_rank * config_.tp_size + config_.tp_rank,
                          {config_.tp_size, config_.pp_size}};
  if (ask.sender == place && ask.room % config_.dp_size == config_.dp_rank) return std::nullopt;
  return Outcome{
      Status::peer_lost,
      fmt::format("room {}: its sender has restarted, and rank {} of {} in DP group {} now has "
                  "the address of rank {}",
                  ask.room, place.rank, config_.tp_size * config_.pp_size, config_.dp_rank, ask.sender.rank)};
}

// Why this receiver alone cannot take part, if so.
std::optional<Outcome> SendingRooms::refusal(LinkId link, const Ask& ask) {
  if (std::optional<Outcome> outcome = misdirection(ask)) return outcome;
  if (!ask.fanout.contains(ask.rank) || ask.window == no_window) {
    return Outcome{Status::mismatch,
                   fmt::format("rank {} is not one of those that this sender serves", ask.rank)};
  }
  if (ask.fanout.size() > Fanout::max_size || ask.terms.size() > Ask::max_terms_bytes) {
    return Outcome{Status::too_large,
                   fmt::format("a sender serves at most {} ranks a room, with grants of at most {} bytes",
                               Fanout::max_size, Ask::max_terms_bytes)};
  }
  if (const EndedRooms::Entry* ended = ended_.find(ask.room)) {
    if (!ended->outcome.landed()) return ended->outcome;
    return Outcome{Status::duplicate,
                   fmt::format("room {} has already been delivered; a room id is used once", ask.room)};
  }
  const auto entry = rooms_.find(ask.room);
  if (entry == rooms_.end()) {
    if (rooms_.size() < max_open_rooms) return std::nullopt;
    return Outcome{Status::too_large, fmt::format("the sender already has {} open rooms", max_open_rooms)};
  }
  Room& room = entry->second;
  if (room.failure) return room.failure;
  if (room.receivers.empty() || room.find(link, ask.window) != nullptr) return std::nullopt;
  const auto has_rank = [&](const Receiver& receiver) { return receiver.ask.rank == ask.rank; };
  if (room.everyone_came() || std::ranges::any_of(room.receivers, has_rank)) {
    return Outcome{Status::duplicate,
                   fmt::format("room {} already has a receiver for rank {}", ask.room, ask.rank)};
  }
  const Fanout& fanout = room.receivers.front().ask.fanout;
  if (fanout == ask.fanout) return std::nullopt;
  return Outcome{Status::mismatch,
                 fmt::format("room {}'s receivers have tp_size {} and pp_size {}, not {} and {}", ask.room,
                             fanout.tp_size, fanout.stages, ask.fanout.tp_size, ask.fanout.stages)};
}

void SendingRooms::on(LinkId link, Transport transport, Ask ask, Clock::time_point now) {
  if (std::optional<Outcome> refused = refusal(link, ask)) {
    actions_.emplace_back(Send{link, Ended{ask.window, std::move(*refused)}});
    return;
  }
  const auto entry = rooms_.try_emplace(ask.room).first;
  Room& room = entry->second;
  room.transport = transport;
  const Clock::time_point deadline = ask.patience.deadline(now);
  if (Receiver* known = room.find(link, ask.window)) {
    if (known->has_asked()) return;
    known->ask.terms = std::move(ask.terms);
    // The time spent waiting for space is not counted against anyone.
    known->deadline = deadline;
    for (Receiver& other : room.receivers)
      other.deadline = other.has_asked() ? std::max(other.deadline, deadline) : other.deadline;
    room.deadline = std::max(room.deadline, now + deadlines_.peer);
    room.owes_progress = true;
  } else {
    room.receivers.push_back({link, std::move(ask), deadline});
    room.owes_progress = room.awaiting() == Awaiting::space;
  }
  write_what_is_ready(entry, now);
}

void SendingRooms::on_ready(RoomId id, Clock::time_point now) {
  if (const auto entry = rooms_.find(id); entry != rooms_.end()) write_what_is_ready(entry, now);
}

void SendingRooms::write_what_is_ready(Rooms::iterator entry, Clock::time_point now) {
  Room& room = entry->second;
  if (!room.everyone_asked()) return;
  auto chunk = room.unwritten.begin();
  try {
    for (; chunk != room.unwritten.end() && (!chunk->ready || chunk->ready()); ++chunk) write(entry, *chunk);
  } catch (const Error& error) {
    return fail(entry, {error.status(), fmt::format("room {}: {}", entry->first, error.what())}, now);
  }
  if (chunk == room.unwritten.begin()) return;
  room.unwritten.erase(room.unwritten.begin(), chunk);
  room.deadline = now + deadlines_.transfer;
  room.owes_progress = true;
}

void SendingRooms::write(Rooms::iterator entry, const Chunk& chunk) {
  Room& room = entry->second;
  std::vector<const Ask*> asks;
  asks.reserve(room.receivers.size());
  for (const Receiver& receiver : room.receivers) asks.push_back(&receiver.ask);
  const auto deliveries = std::make_shared<std::vector<Delivery>>(chunk.plan(asks, room.memo));
  for (std::size_t i = 0; i < asks.size(); ++i) {
    Receiver& receiver = room.receivers[i];
    Delivery& delivery = deliveries->at(i);
    ++receiver.open_writes;
    actions_.emplace_back(
        Write{receiver.link,
              entry->first,
              {receiver.ask.window, room.written_chunks, chunk.last, std::move(delivery.note)},
              {deliveries, &delivery.batch}});
  }
  ++room.written_chunks;
}

void SendingRooms::on(LinkId link, const Stop& stop, Clock::time_point now) {
  const auto entry = rooms_.find(stop.room);
  Receiver* const receiver = entry == rooms_.end() ? nullptr : entry->second.find(link, stop.window);
  const bool draining = receiver != nullptr && receiver->open_writes > 0;
  if (draining) receiver->owed_drained = stop.wants_drained;
  if (receiver != nullptr) fail(entry, as_failure(stop.outcome), now);
  if (stop.wants_drained && !draining) actions_.emplace_back(Send{link, Drained{stop.window}});
}

void SendingRooms::on_written(RoomId id, LinkId link, WindowId window, const Outcome& outcome,
                              Clock::time_point now) {
  const auto entry = rooms_.find(id);
  Room& room = entry->second;
  Receiver& receiver = *room.find(link, window);
  if (--receiver.open_writes == 0 && receiver.owed_drained)
    actions_.emplace_back(Send{link, Drained{window}});
  if (!outcome.landed() && !room.failure) return fail(entry, outcome, now);
  if (!room.failure && !room.writing()) {
    room.deadline = now + deadlines_.peer;
    room.owes_progress = true;
  }
  conclude_if_done(entry, now);
}

void SendingRooms::on_called_off(RoomId id, const Outcome& outcome, Clock::time_point now) {
  if (ended_.find(id) != nullptr) return;
  // With every receiver here, whoever gave up at the server was a duplicate.
  const auto entry = rooms_.try_emplace(id).first;
  if (!entry->second.everyone_came()) fail(entry, as_failure(outcome), now);
}

void SendingRooms::on_link_closed(LinkId link, const Outcome& cause, Clock::time_point now) {
  for (auto next = rooms_.begin(); next != rooms_.end();) {
    const auto entry = next++;
    const Room& room = entry->second;
    // An open write reports the loss itself, and a receiver that has everything is free to go.
    const auto is_missed = [&](const Receiver& receiver) {
      return receiver.link == link && receiver.open_writes == 0;
    };
    if (!room.all_written() && std::ranges::any_of(room.receivers, is_missed)) fail(entry, cause, now);
  }
}

void SendingRooms::fail(Rooms::iterator entry, const Outcome& outcome, Clock::time_point now) {
  Room& room = entry->second;
  if (room.failure) return;
  room.failure = outcome;
  room.unwritten.clear();
  room.deadline = now + deadlines_.fence;
  for (const Receiver& receiver : room.receivers) {
    actions_.emplace_back(Send{receiver.link, Ended{receiver.ask.window, outcome}});
    if (receiver.open_writes > 0) actions_.emplace_back(StopWrites{receiver.link, receiver.ask.window});
  }
  conclude_if_done(entry, now);
}

void SendingRooms::conclude_if_done(Rooms::iterator entry, Clock::time_point now) {
  const Room& room = entry->second;
  if (room.writing() || !(room.failure || room.all_written())) return;
  const Outcome outcome = room.failure.value_or(Outcome());
  if (room.begun) {
    --begun_rooms_;
    concluded_.push_back({entry->first, outcome, room.transport});
    actions_.emplace_back(Release{entry->first, outcome});
  }
  ended_.add(entry->first, {outcome, room.begun}, now);
  rooms_.erase(entry);
}

void SendingRooms::tick(Clock::time_point now, const std::function<std::string()>& trouble) {
  ended_.expire(now);
  std::unordered_set<LinkId> links;
  for (auto next = rooms_.begin(); next != rooms_.end();) {
    for (const Receiver& receiver : next->second.receivers) links.insert(receiver.link);
    check_time(next++, now, trouble);
  }
  for (const LinkId link : links) actions_.emplace_back(ExpectLife{link});
}

void SendingRooms::check_time(Rooms::iterator entry, Clock::time_point now,
                              const std::function<std::string()>& trouble) {
  Room& room = entry->second;
  if (room.failure) {
    if (now < room.deadline) return;
    room.deadline = Clock::time_point::max();
    for (const Receiver& receiver : room.receivers) {
      if (receiver.open_writes > 0) actions_.emplace_back(Fence{receiver.link});
    }
    return;
  }

  const Clock::time_point deadline = room.next_deadline();
  if (now < deadline) {
    if (!std::exchange(room.owes_progress, false)) return;
    for (const Receiver& receiver : room.receivers) {
      const Progress progress{receiver.ask.window, Patience::until(deadline, now), room.awaiting()};
      if (receiver.has_asked()) actions_.emplace_back(Send{receiver.link, progress});
    }
    return;
  }
  std::string reason = fmt::format("room {} ran out of time: {}", entry->first, awaited(room));
  if (const std::string cause = room.everyone_came() ? "" : trouble(); !cause.empty()) reason += "; " + cause;
  fail(entry, {Status::timed_out, reason}, now);
}

std::string SendingRooms::awaited(const Room& room) {
  if (room.receivers.empty()) return "no receiver came";
  if (room.writing()) return "its bytes were still moving";
  const Fanout fanout = room.receivers.front().ask.fanout;
  std::vector<std::uint32_t> absent;
  std::vector<std::uint32_t> full;
  for (std::uint32_t index = 0; index < fanout.size(); ++index) {
    const std::uint32_t rank = fanout.rank(index);
    const auto found = std::ranges::find(room.receivers, rank, [](const Receiver& r) { return r.ask.rank; });
    if (found == room.receivers.end()) {
      absent.push_back(rank);
    } else if (!found->has_asked()) {
      full.push_back(rank);
    }
  }
  std::vector<std::string> parts;
  if (!room.begun) parts.emplace_back("the sender never began it");
  if (room.begun && room.unwritten.empty()) parts.emplace_back("the sender was still waiting for its data");
  if (!room.unwritten.empty() && room.everyone_asked())
    parts.emplace_back("the sender's data was never ready");
  if (!absent.empty()) parts.push_back(fmt::format("receiver {} never came", name_ranks(absent)));
  if (!full.empty()) parts.push_back(fmt::format("receiver {} had no space", name_ranks(full)));
  return fmt::format("{}", fmt::join(parts, ", and "));
}

}  // namespace kvferry::control
