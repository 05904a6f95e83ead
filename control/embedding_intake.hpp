// A receiver's embedding items, from staging to release: their rooms, their slots and their requests.
#pragma once

#include <deque>
#include <span>

#include "control/intake.hpp"
#include "control/slot_table.hpp"

namespace kvferry::control {

class EmbeddingIntake final : public Intake {
 public:
  /// Throws Error for a bad configuration.
  EmbeddingIntake(EmbeddingReceiverConfig config, const Deadlines& deadlines, Actions& actions,
                  NewWindows new_windows);

  /// Throws Error, and stages nothing.
  void stage(RequestId request, std::span<const EmbeddingItem> items, Clock::time_point now);
  Settled settle(const Poll& agreed, Clock::time_point now);
  void release(std::span<const SlotId> slots, Clock::time_point now);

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

  std::vector<Leg> legs(WindowId window, SenderSizes senders, Clock::time_point now) override;
  void stop_rooms(RequestId request, const Outcome& outcome, Clock::time_point now) override;
  void on_chunk(WindowId window, const Mark& mark, std::uint64_t bytes) override;
  void on_ended(WindowId window, const Outcome& outcome, Transport transport, Clock::time_point now) override;
  void on_left(WindowId window, bool safe, Clock::time_point now) override;

  [[nodiscard]] std::optional<Outcome> misfit(const LandedItem& item) const;
  void lease(Clock::time_point now);
  void grant(WindowId window, const LandedItem& item, Clock::time_point now);
  void discard(Windows windows);

  const EmbeddingReceiverConfig config_;
  SlotTable slots_;
  // An item stays until its room has left and, if it landed, until it is handed out or discarded.
  std::unordered_map<WindowId, Item> items_;
  std::unordered_map<RequestId, Windows> requests_;
  std::deque<WindowId> awaiting_slot_;
};

}  // namespace kvferry::control
