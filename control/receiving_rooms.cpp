#include "control/receiving_rooms.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <unordered_set>

namespace kvferry::control {

ReceivingRooms::Room* ReceivingRooms::find_open(WindowId window) {
  const auto found = rooms_.find(window);
  return found == rooms_.end() || found->second.awaiting == Awaiting::stop ? nullptr : &found->second;
}

void ReceivingRooms::open(WindowId window, RoomId room, std::string bootstrap, Clock::time_point now) {
  actions_.emplace_back(Locate{window, bootstrap, room});
  rooms_.emplace(window, Room{.id = room, .bootstrap = std::move(bootstrap), .opened = now});
}

void ReceivingRooms::open_beside(WindowId window, WindowId sibling) {
  const Room& room = rooms_.at(sibling);
  rooms_.emplace(window, Room{.id = room.id, .bootstrap = room.bootstrap, .opened = room.opened});
}

std::vector<OpenRoom> ReceivingRooms::open_rooms() const {
  std::map<RoomId, Awaiting> earliest;
  for (const auto& [window, room] : rooms_) {
    Awaiting awaiting = room.awaiting;
    if (awaiting != Awaiting::stop && !room.asked())
      awaiting = room.meeting ? Awaiting::space : Awaiting::other_side;
    Awaiting& known = earliest.try_emplace(room.id, awaiting).first->second;
    known = std::min(known, awaiting);
  }
  std::vector<OpenRoom> open;
  open.reserve(earliest.size());
  for (const auto& [room, awaiting] : earliest) open.push_back({room, awaiting});
  return open;
}

void ReceivingRooms::grant(WindowId window, Grant grant, Clock::time_point now) {
  Room* const room = find_open(window);
  if (room == nullptr) return;
  room->grant = std::move(grant);
  room->deadline = now + deadlines_.peer + grace;
  if (room->meeting) ask(window, *room, now);
}

void ReceivingRooms::on_met(WindowId window, const Meeting& meeting, Clock::time_point now) {
  Room* const room = find_open(window);
  if (room == nullptr || room->meeting) return;
  room->meeting = meeting;
  ask(window, *room, now);
}

void ReceivingRooms::ask(WindowId window, Room& room, Clock::time_point now) {
  const Meeting& meeting = *room.meeting;
  Ask ask{.room = room.id,
          .window = window,
          .rank = meeting.rank,
          .fanout = meeting.fanout,
          .sender = meeting.sender};
  if (room.grant) {
    ask.patience = Patience::until(room.deadline - grace, now);
    ask.terms = std::move(room.grant->terms);
    actions_.emplace_back(OpenWindow{window, meeting.link, std::move(room.grant->extents)});
  } else {
    ask.patience = Patience::until(room.opened + deadlines_.space + grace, now);
  }
  actions_.emplace_back(Send{meeting.link, std::move(ask)});
}

void ReceivingRooms::on_unreachable(WindowId window, const Outcome& cause, Clock::time_point now) {
  Room* const room = find_open(window);
  if (room == nullptr) return;
  if (cause.status != Status::peer_lost) return fail(window, cause, now);
  room->unreachable = cause.reason;  // It may have restarted at another address.
  actions_.emplace_back(Locate{window, room->bootstrap, room->id, true});
}

void ReceivingRooms::on_over(WindowId window, const Outcome& outcome, Clock::time_point now) {
  Room* const room = find_open(window);
  if (room == nullptr || room->meeting) return;
  room->told = true;
  end(window, as_failure(outcome), true, now);
}

void ReceivingRooms::fail(WindowId window, const Outcome& outcome, Clock::time_point now) {
  const Room* const room = find_open(window);
  if (room == nullptr) return;
  const bool exposed = room->asked() && room->meeting->direct;
  if (room->meeting) {
    actions_.emplace_back(Send{room->meeting->link, Stop{room->id, window, outcome, exposed}});
  } else {
    actions_.emplace_back(Abandon{window, room->bootstrap, room->id, outcome});
  }
  end(window, outcome, !exposed, now);
}

void ReceivingRooms::end(WindowId window, const Outcome& outcome, bool safe, Clock::time_point now) {
  Room& room = rooms_.at(window);
  if (outcome.landed()) room.kernels = false;
  if (room.asked()) actions_.emplace_back(CloseWindow{window, room.kernels});
  room.awaiting = Awaiting::stop;
  room.deadline = now + deadlines_.fence;
  owner_.on_ended(window, outcome, room.meeting ? room.meeting->transport : Transport::automatic, now);
  if (safe) leave(window, true, now);
}

void ReceivingRooms::leave(WindowId window, bool safe, Clock::time_point now) {
  Room& room = rooms_.at(window);
  if (room.kernels) {
    room.leaving = safe || room.leaving.value_or(false);
    room.deadline = Clock::time_point::max();  // Cutting the link would not hurry a GPU.
    return;
  }
  rooms_.erase(window);
  owner_.on_left(window, safe, now);
}

void ReceivingRooms::expect_kernels(WindowId window) {
  if (Room* const room = find_open(window)) room->kernels = true;
}

void ReceivingRooms::on_kernels_ended(WindowId window, Clock::time_point now) {
  Room& room = rooms_.at(window);
  room.kernels = false;
  if (room.leaving) leave(window, *room.leaving, now);
}

void ReceivingRooms::on(LinkId link, const Message& message, Clock::time_point now) {
  const WindowId window = std::visit([](const auto& content) { return content.window; }, message);
  const auto found = rooms_.find(window);
  if (found == rooms_.end() || !found->second.meeting || found->second.meeting->link != link) return;
  Room& room = found->second;
  if (room.awaiting == Awaiting::stop) {
    if (std::holds_alternative<Drained>(message)) leave(window, true, now);
  } else if (const auto* ended = std::get_if<Ended>(&message)) {
    if (ended->outcome.status == Status::peer_lost) actions_.emplace_back(Forget{room.bootstrap});
    room.told = true;
    fail(window, as_failure(ended->outcome), now);
  } else if (const auto* progress = std::get_if<Progress>(&message)) {
    room.awaiting = std::clamp(progress->awaiting, Awaiting::other_side, Awaiting::bytes);
    const std::array limits = {deadlines_.peer, deadlines_.space, deadlines_.peer, deadlines_.transfer};
    room.deadline =
        std::min(now + limits.at(static_cast<std::size_t>(room.awaiting)), progress->patience.deadline(now)) +
        grace;
  }
}

bool ReceivingRooms::count_chunk(Room& room, const Mark& mark) {
  const auto out_of_range = [](std::uint32_t chunk) {
    return Error(Status::out_of_bounds, fmt::format("chunk {} is repeated or out of range", chunk));
  };
  if (mark.chunk >= max_chunks || mark.chunk < room.next_chunk ||
      !room.early_chunks.emplace(mark.chunk, mark).second) {
    throw out_of_range(mark.chunk);
  }
  while (const auto next = room.early_chunks.extract(room.next_chunk)) {
    ++room.next_chunk;
    if (next.mapped().last && !room.early_chunks.empty())
      throw out_of_range(room.early_chunks.begin()->first);
    owner_.on_chunk(mark.window, next.mapped(), room.bytes);
    if (next.mapped().last) return true;
  }
  return false;
}

std::optional<Outcome> ReceivingRooms::on_arrival(LinkId link, const Mark& mark, std::uint64_t bytes,
                                                  const Outcome& placement, Clock::time_point now) {
  const auto found = rooms_.find(mark.window);
  if (found == rooms_.end() || !found->second.asked() || found->second.meeting->link != link)
    return std::nullopt;
  Room& room = found->second;
  if (room.awaiting == Awaiting::stop) return std::nullopt;
  if (placement.status == Status::cancelled) return placement;  // The sender ends the room, and knows why.
  try {
    if (!placement.landed()) throw Error(placement);
    room.bytes += bytes;
    if (!count_chunk(room, mark)) return Outcome();
  } catch (const Error& error) {
    Outcome outcome{error.status(), fmt::format("room {}: {}", room.id, error.what())};
    fail(mark.window, outcome, now);
    return outcome;
  }
  end(mark.window, {}, true, now);
  return Outcome();
}

void ReceivingRooms::on_link_closed(LinkId link, const Outcome& cause, bool fenced, Clock::time_point now) {
  // The owner reacts to each, so nothing leaves before all have ended: a freed slot must not be granted to
  // another room of this link.
  std::vector<std::pair<WindowId, bool>> lost;
  for (const auto& [window, room] : rooms_) {
    if (room.meeting && room.meeting->link == link) lost.emplace_back(window, fenced || !room.asked());
  }
  std::ranges::sort(lost);
  for (const auto& [window, safe] : lost) {
    if (find_open(window) != nullptr) end(window, cause, false, now);
  }
  for (const auto& [window, safe] : lost) {
    if (rooms_.contains(window)) leave(window, safe, now);
  }
}

// What the room has waited too long for, or nothing.
std::string ReceivingRooms::overdue(const Room& room, Clock::time_point now) const {
  if (!room.meeting && now >= room.opened + deadlines_.peer) {
    return room.unreachable.empty() ? fmt::format("no sender claimed it at {}", room.bootstrap)
                                    : fmt::format("its sender could not be reached: {}", room.unreachable);
  }
  if (!room.grant && now >= room.opened + deadlines_.space) return "the receiver had no space for it";
  if (!room.asked() || now < room.deadline) return "";
  return room.awaiting == Awaiting::bytes ? "its bytes were still moving" : "the sender's data did not come";
}

void ReceivingRooms::tick(Clock::time_point now,
                          const std::function<std::string(const std::string&)>& trouble) {
  std::unordered_set<LinkId> links;
  std::vector<std::pair<WindowId, std::string>> late;
  for (auto& [window, room] : rooms_) {
    if (room.meeting) links.insert(room.meeting->link);
    if (room.awaiting == Awaiting::stop) {
      if (now < room.deadline) continue;
      room.deadline = Clock::time_point::max();
      actions_.emplace_back(Fence{room.meeting->link});
    } else if (std::string reason = overdue(room, now); !reason.empty()) {
      if (const std::string cause = room.meeting ? "" : trouble(room.bootstrap); !cause.empty())
        reason += "; " + cause;
      late.emplace_back(window, fmt::format("room {} ran out of time: {}", room.id, reason));
    }
  }
  std::ranges::sort(late);
  for (auto& [window, reason] : late) fail(window, {Status::timed_out, std::move(reason)}, now);
  for (const LinkId link : links) actions_.emplace_back(ExpectLife{link});
}

}  // namespace kvferry::control
