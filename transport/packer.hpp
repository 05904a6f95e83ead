// Gets a ring from the peer when a transfer first needs one, and gives it back when none has for a while.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "transport/link_messages.hpp"
#include "transport/staging.hpp"
#include "transport/stream_lane.hpp"

namespace kvferry {

/// Any thread may call anything, with no mutex held.
class Packer {
 public:
  /// An unused ring is kept for this long, and so is a refusal.
  static constexpr long patience_ticks = std::chrono::seconds(2) / Reactor::tick_period;

  using Tell = std::function<void(const link_messages::Message&)>;
  using Fallback = std::function<void(std::shared_ptr<Transfer>)>;

  /// `lane` runs over the staging's pipe. `without_ring` gets the transfers for which there is no ring.
  Packer(std::shared_ptr<Staging> staging, StreamLane& lane, Tell tell, Fallback without_ring)
      : staging_(std::move(staging)),
        lane_(lane),
        tell_(std::move(tell)),
        without_ring_(std::move(without_ring)) {}

  /// False while a ring is known to be lacking.
  [[nodiscard]] bool worth_trying(Direction direction);
  /// Takes a write.
  void submit(std::shared_ptr<Transfer> transfer);
  void tick();

  /// These throw Error if the peer is out of turn.
  void on_wanted();
  void on_offered(const link_messages::RingOffer& offer);
  void on_returned() { staging_->close_incoming(); }
  void on_read_refused();

 private:
  enum class Ring : std::uint8_t { none, asked_for, ready, returning };

  [[nodiscard]] bool may_have_ring() const;
  void settle(Ring state);

  const std::shared_ptr<Staging> staging_;
  StreamLane& lane_;
  const Tell tell_;
  const Fallback without_ring_;

  std::mutex mutex_;
  Ring ring_ = Ring::none;
  std::vector<std::weak_ptr<Transfer>> waiting_;  // Weak, so that one that is stopped ends at once.
  int submitting_ = 0;
  long unused_ticks_ = 0;
  long ticks_without_writes_ = 0;  // Still to come, like the next.
  long ticks_without_reads_ = 0;
};

}  // namespace kvferry
