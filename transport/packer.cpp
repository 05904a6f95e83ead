#include "transport/packer.hpp"

#include <utility>

namespace kvferry {

bool Packer::may_have_ring() const {
  return ring_ != Ring::none || (ticks_without_writes_ == 0 && staging_->affordable());
}

bool Packer::worth_trying(Direction direction) {
  const std::lock_guard lock(mutex_);
  return direction == Direction::write ? may_have_ring() : ticks_without_reads_ == 0;
}

void Packer::submit(std::shared_ptr<Transfer> transfer) {
  std::unique_lock lock(mutex_);
  if (ring_ == Ring::ready) {
    ++submitting_;
    lock.unlock();
    lane_.submit(std::move(transfer));
    lock.lock();
    --submitting_;
    unused_ticks_ = 0;
  } else if (!may_have_ring()) {
    lock.unlock();
    without_ring_(std::move(transfer));
  } else {
    waiting_.push_back(transfer);
    if (ring_ != Ring::none) return;
    ring_ = Ring::asked_for;
    lock.unlock();
    tell_(link_messages::RingWanted{});
  }
}

void Packer::on_wanted() {
  const std::optional<RingAddress> ring = staging_->open_incoming();
  tell_(link_messages::RingOffer{ring.has_value(), ring.value_or(RingAddress())});
}

// Our own ring is made only now, which keeps its registration out of the caller's submit().
void Packer::on_offered(const link_messages::RingOffer& offer) {
  std::unique_lock lock(mutex_);
  if (ring_ != Ring::asked_for) throw Error(Status::mismatch, "the peer offered a ring that nobody wanted");
  lock.unlock();
  if (offer.granted && staging_->open_outgoing(offer.ring)) return settle(Ring::ready);
  if (offer.granted) tell_(link_messages::RingReturned{});
  lock.lock();
  ticks_without_writes_ = patience_ticks;
  lock.unlock();
  settle(Ring::none);
}

void Packer::on_read_refused() {
  const std::lock_guard lock(mutex_);
  ticks_without_reads_ = patience_ticks;
}

void Packer::settle(Ring state) {
  std::unique_lock lock(mutex_);
  ring_ = state;
  unused_ticks_ = 0;
  const auto waiting = std::exchange(waiting_, {});
  lock.unlock();
  for (const auto& weak : waiting) {
    if (std::shared_ptr<Transfer> transfer = weak.lock()) submit(std::move(transfer));
  }
}

// Transfers wait while the ring is being returned, so that no new request overtakes the news of that.
void Packer::tick() {
  std::unique_lock lock(mutex_);
  if (ticks_without_writes_ > 0) --ticks_without_writes_;
  if (ticks_without_reads_ > 0) --ticks_without_reads_;
  if (ring_ != Ring::ready || submitting_ > 0 || ++unused_ticks_ < patience_ticks) return;
  ring_ = Ring::returning;
  lock.unlock();
  lane_.rest();
  if (staging_->has_outgoing()) return settle(Ring::ready);
  tell_(link_messages::RingReturned{});
  settle(Ring::none);
}

}  // namespace kvferry
