#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>

#include "control/actions.hpp"
#include "engine/core.hpp"

namespace kvferry {

/// A sender or a receiver: it feeds events to the rules under one lock, and carries out their actions, in
/// order, outside it.
class RoomSide : public std::enable_shared_from_this<RoomSide> {
 public:
  RoomSide(const RoomSide&) = delete;
  RoomSide& operator=(const RoomSide&) = delete;
  virtual ~RoomSide() = default;

  [[nodiscard]] virtual bool sends() const = 0;
  virtual void on_message(Link& link, control::Message& message) = 0;
  /// Nothing if the window is not this side's.
  virtual std::optional<Outcome> on_arrival(Link& /*link*/, const Arrival& /*arrival*/) {
    return std::nullopt;
  }
  virtual void on_link_closed(LinkId link, const Outcome& cause, bool fenced) = 0;
  virtual void tick() = 0;

  /// Ends every room, and those that are opened later.
  void end_all(const Outcome& outcome);
  /// Also waits until the caller's memory is out of use, and leaves the engine.
  void close(const Outcome& outcome);

  bool wait(std::chrono::milliseconds timeout);
  int descriptor() { return news_.descriptor(); }

 protected:
  explicit RoomSide(std::shared_ptr<EngineCore> core) : core_(std::move(core)) {}

  /// Runs `event(now)` under the lock, and then what it asked for.
  auto apply(auto event) {
    std::unique_lock lock(mutex_);
    if constexpr (std::is_void_v<decltype(event(Clock::now()))>) {
      event(Clock::now());
      follow_up(lock);
    } else {
      auto result = event(Clock::now());
      follow_up(lock);
      return result;
    }
  }

  Hub& hub() { return core_->hub(); }

  // These three run under the lock.
  virtual void end_rooms(const Outcome& outcome, Clock::time_point now) = 0;
  [[nodiscard]] virtual bool has_rooms() = 0;
  [[nodiscard]] virtual bool awaits_kernels() { return false; }
  virtual bool has_news() = 0;
  /// So does this, after each event. It carries out and removes the actions that cannot wait for the queue.
  virtual void keep_windows() {}
  /// The actions that only this kind of side has. No lock is held.
  virtual void perform_own(control::Action& action) = 0;
  /// After this, the bootstrap client makes no more calls.
  virtual void stop_bootstrap_client() = 0;

  control::Actions actions_;  // Where the rules put theirs.
  Event news_;

 private:
  void leave(const Outcome& outcome);
  void follow_up(std::unique_lock<std::mutex>& lock);
  void perform(control::Action& action);

  const std::shared_ptr<EngineCore> core_;
  std::once_flag left_;
  std::mutex mutex_;
  std::optional<Outcome> ending_;
  control::Actions queued_;
  control::Actions performing_;  // Not empty while some thread is at it.
  bool closed_ = false;
  std::condition_variable quiet_;
};

}  // namespace kvferry
