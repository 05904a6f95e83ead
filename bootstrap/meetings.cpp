#include "bootstrap/meetings.hpp"

#include <fmt/core.h>

namespace kvferry::bootstrap {

void Meetings::attend(const Request& request, const std::shared_ptr<Exchange>& reply) {
  const auto attendance = decode<Attendance>(request.body);
  Seats& seats = groups_[attendance.group];
  for (const auto& [rank, seat] : seats) {
    const Attendance& other = seat.attendance;
    if (other.size != attendance.size) {
      return reply->respond({409, fmt::format("rank {} says that it has {} ranks, and rank {} says {}", rank,
                                              other.size, attendance.rank, attendance.size)});
    }
    if (rank == attendance.rank && other.card != attendance.card) {
      return reply->respond({409, fmt::format("another process is already waiting as rank {}", rank)});
    }
  }
  const Seat earlier = std::exchange(seats[attendance.rank], {attendance, reply, request.time});
  if (const auto replaced = earlier.reply.lock()) replaced->respond({410, "the rank has asked again"});
  reply->on_hang_up([this, attendance, since = request.time] { leave(attendance, since); });
  if (seats.size() < attendance.size) return;

  const Response roll = roll_of(seats);
  const auto complete = groups_.extract(attendance.group);
  for (const auto& [rank, seat] : complete.mapped()) {
    if (const auto waiting = seat.reply.lock()) waiting->respond(roll);
  }
}

void Meetings::leave(const Attendance& attendance, Time since) {
  const auto group = groups_.find(attendance.group);
  if (group == groups_.end()) return;
  const auto seat = group->second.find(attendance.rank);
  if (seat != group->second.end() && seat->second.since == since) group->second.erase(seat);
  if (group->second.empty()) groups_.erase(group);
}

Response Meetings::roll_of(const Seats& seats) {
  Roll roll;
  const std::uint32_t size = seats.begin()->second.attendance.size;
  for (std::uint32_t rank = 0; rank < size; ++rank) {
    if (!seats.contains(rank)) roll.missing.push_back(rank);
    if (seats.size() == size) roll.cards.push_back(seats.at(rank).attendance.card);
  }
  return {200, encode(roll), "application/json"};
}

void Meetings::tick(Time now) {
  const auto overdue = [&](const auto& entry) { return entry.second.since + hold_time <= now; };
  for (auto& [name, seats] : groups_) {
    for (const auto& entry : seats) {
      const auto waiting = entry.second.reply.lock();
      if (waiting && overdue(entry)) waiting->respond(roll_of(seats));
    }
    std::erase_if(seats, overdue);
  }
  std::erase_if(groups_, [](const auto& entry) { return entry.second.empty(); });
}

}  // namespace kvferry::bootstrap
