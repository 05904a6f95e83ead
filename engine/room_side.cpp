#include "engine/room_side.hpp"

#include "engine/waiting.hpp"
#include "support/log.hpp"

namespace kvferry {

void RoomSide::end_all(const Outcome& outcome) {
  apply([&](Clock::time_point) { ending_ = ending_.value_or(outcome); });
  std::unique_lock lock(mutex_);  // Another thread may be the one that tells the peers.
  quiet_.wait(lock, [this] { return performing_.empty(); });
}

void RoomSide::close(const Outcome& outcome) {
  if (core_->leak_if_forked(shared_from_this())) return;
  std::call_once(left_, [&] { leave(outcome); });
}

bool RoomSide::wait(std::chrono::milliseconds timeout) {
  return wait_for(hub().reactor(), news_, deadline_after(timeout));
}

void RoomSide::leave(const Outcome& outcome) {
  end_all(outcome);
  // A fence ends every room well within this, unless the device itself has stopped answering.
  const auto patience = hub().config().deadlines.fence + std::chrono::seconds(60);
  std::unique_lock lock(mutex_);
  while (!quiet_.wait_for(lock, patience, [this] { return !has_rooms(); })) {
    if (!awaits_kernels()) {
      log::warning("an RDMA device did not stop, and may still use the memory of open rooms");
      break;
    }
    log::warning("still waiting for a GPU to finish writing the memory of closed rooms");
  }
  quiet_.wait(lock, [this] { return performing_.empty(); });
  closed_ = true;
  lock.unlock();
  core_->detach(*this);
  stop_bootstrap_client();
}

// Whoever finds nobody at it carries out the queue, so actions keep their order and may cause new events.
void RoomSide::follow_up(std::unique_lock<std::mutex>& lock) {
  if (ending_) end_rooms(*ending_, Clock::now());
  keep_windows();
  for (control::Action& action : actions_) {
    if (!closed_ || std::holds_alternative<control::Send>(action)) {
      queued_.push_back(std::move(action));
    }
  }
  actions_.clear();
  if (has_news()) news_.set();
  if (performing_.empty()) {
    while (!queued_.empty()) {
      performing_.swap(queued_);
      lock.unlock();
      for (control::Action& action : performing_) perform(action);
      lock.lock();
      performing_.clear();
    }
  }
  if (ending_) quiet_.notify_all();
}

void RoomSide::perform(control::Action& action) {
  const auto on_link = [&](LinkId id, auto use) {
    if (const std::shared_ptr<Link> link = hub().find(id)) use(*link);
  };
  if (const auto* send = std::get_if<control::Send>(&action)) {
    on_link(send->link, [&](Link& link) { link.send(wire::encode(send->message)); });
  } else if (const auto* watched = std::get_if<control::ExpectLife>(&action)) {
    on_link(watched->link, [](Link& link) { link.expect_life(); });
  } else if (const auto* fence = std::get_if<control::Fence>(&action)) {
    on_link(fence->link, [&](Link& link) {
      if (link.closing()) return;
      hub().counters().fences.add();
      log::warning("cutting the link with {}: the writes of an ended room did not stop in time", link.peer());
      link.close({Status::peer_lost, "the link was cut to stop the writes of another room"});
    });
  } else {
    perform_own(action);
  }
}

}  // namespace kvferry
