// What every kind of receiver has: rooms, and the requests that they belong to.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "control/receiving_rooms.hpp"
#include "control/request_book.hpp"

namespace kvferry::control {

/// Gives the first of that many consecutive, unused window ids.
using NewWindows = std::function<WindowId(std::size_t)>;

/// A sender to connect to for a room, and who we are to it.
struct Leg {
  WindowId window = no_window;
  std::uint32_t sender = 0;  ///< PP stage x tp_size + TP rank.
  std::uint32_t rank = 0;
  Fanout fanout{};
};

class Intake : protected RoomOwner {
 public:
  /// The bootstrap server has answered a Locate.
  std::vector<Leg> on_found(WindowId window, SenderSizes senders, Clock::time_point now) {
    try {
      if (rooms_.is_open(window)) return legs(window, senders, now);
    } catch (const Error& error) {
      rooms_.fail(window, error.outcome(), now);
    }
    return {};
  }

  void fail(RequestId request, const Outcome& outcome, Clock::time_point now, bool hearsay = false) {
    if (!book_.fail(request, outcome, hearsay)) return;
    news_ = true;
    stop_rooms(request, outcome, now);
  }

  [[nodiscard]] Poll poll() const { return book_.poll(); }
  /// Whether there is something for a waiting caller, since the last call.
  bool take_news() { return std::exchange(news_, false); }
  ReceivingRooms& rooms() { return rooms_; }

 protected:
  Intake(RequestBook::Ending ending, const Deadlines& deadlines, Actions& actions, NewWindows new_windows)
      : new_windows_(std::move(new_windows)), rooms_(deadlines, *this, actions), book_(ending) {}

  /// Throws Error if such senders cannot serve us.
  virtual std::vector<Leg> legs(WindowId window, SenderSizes senders, Clock::time_point now) = 0;
  virtual void stop_rooms(RequestId request, const Outcome& outcome, Clock::time_point now) = 0;

  std::vector<RequestBook::Settlement> settle_book(const Poll& agreed, Clock::time_point now) {
    std::vector<RequestBook::Settlement> settlements = book_.settle(agreed);
    for (const RequestBook::Settlement& settlement : settlements) {
      if (!settlement.failed_elsewhere) continue;
      news_ = true;
      stop_rooms(settlement.request, RequestBook::failed_elsewhere(), now);
    }
    return settlements;
  }

  const NewWindows new_windows_;
  ReceivingRooms rooms_;
  RequestBook book_;
  bool news_ = false;
};

}  // namespace kvferry::control
