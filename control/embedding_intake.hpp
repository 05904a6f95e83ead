// A receiver's embedding items, from staging to release: their rooms, their slots and their requests.
#pragma once

#include <deque>
#include <span>

#include "control/receiving_rooms.hpp"
#include "control/request_book.hpp"
#include "control/slot_table.hpp"

namespace kvferry::control {

class EmbeddingIntake final : private RoomOwner {
 public:
  /// Throws Error for a bad configuration.
  EmbeddingIntake(EmbeddingReceiverConfig config, const Deadlines& deadlines, Actions& actions);

  /// The items take the windows from `first_window` on. Throws Error, and stages nothing.
  void stage(RequestId request, std::span<const EmbeddingItem> items, WindowId first_window,
             Clock::time_point now);
  [[nodiscard]] Poll poll() const { return book_.poll(); }
  Settled settle(const Poll& agreed, Clock::time_point now);
  void release(std::span<const SlotId> slots, Clock::time_point now);
  void fail(RequestId request, const Outcome& outcome, Clock::time_point now);

  /// Whether poll() or the held slots have changed since the last call.
  bool take_news() { return std::exchange(news_, false); }
  ReceivingRooms& rooms() { return rooms_; }
  [[nodiscard]] const SlotTable& slots() const { return slots_; }

 private:
  struct Item {
    LandedItem facts;
    std::size_t position = 0;
    bool ended = false;
    bool landed = false;
  };

  struct Windows {
    WindowId first = no_window;
    std::size_t count = 0;
  };

  void check_delivery(WindowId window, std::uint64_t bytes, const std::string& note) override;
  void on_ended(WindowId window, const Outcome& outcome, Transport transport, Clock::time_point now) override;
  void on_left(WindowId window, bool safe, Clock::time_point now) override;

  [[nodiscard]] std::optional<Outcome> misfit(const LandedItem& item) const;
  void lease(Clock::time_point now);
  void grant(WindowId window, const LandedItem& item, Clock::time_point now);
  void stop_rooms(Windows windows, const Outcome& outcome, Clock::time_point now);
  void discard(Windows windows);

  const EmbeddingReceiverConfig config_;
  ReceivingRooms rooms_;
  RequestBook book_;
  SlotTable slots_;
  // An item stays until its room has left and, if it landed, until it is handed out or discarded.
  std::unordered_map<WindowId, Item> items_;
  std::unordered_map<RequestId, Windows> requests_;
  std::deque<WindowId> awaiting_slot_;
  bool news_ = false;
};

}  // namespace kvferry::control
