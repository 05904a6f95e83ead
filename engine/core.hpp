#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>
#include <vector>

#include "kvferry/engine.hpp"
#include "transport/hub.hpp"

namespace kvferry {

class RoomSide;

/// Talks over the engine's links without rooms, as a fan-out group does. Called as a LinkUser is.
class Guest {
 public:
  /// Starts its messages. No room message does.
  static constexpr std::byte mark{0xFF};

  virtual ~Guest() = default;

  /// Every guest hears every message, without the mark.
  virtual void on_message(std::span<const std::byte> message) = 0;
  virtual void on_link_closed(LinkId link, const Outcome& cause) = 0;
  virtual void tick() = 0;
};

/// What an Engine shares with the objects made from it. It takes what arrives on links to whom it is for.
class EngineCore final : private LinkUser {
 public:
  explicit EngineCore(const EngineConfig& config);
  ~EngineCore() override { close(); }

  void close();
  Hub& hub() { return hub_; }

  /// Throws Error for a second sender.
  void attach(const std::shared_ptr<RoomSide>& side);
  void detach(const RoomSide& side);
  void admit(std::shared_ptr<Guest> guest);
  void dismiss(const Guest& guest);

  std::vector<Notification> take_notifications(std::chrono::milliseconds timeout);
  int notification_descriptor() { return notified_.descriptor(); }

  /// A forked child has none of the threads, and its locks may be held for ever. So there, instead of being
  /// closed, `object` is kept alive until the process ends. Returns whether that is so.
  bool leak_if_forked(std::shared_ptr<void> object) const;

 private:
  using Sides = std::vector<std::shared_ptr<RoomSide>>;

  void on_message(Link& link, std::span<const std::byte> bytes) override;
  std::optional<Outcome> on_arrival(Link& link, const Arrival& arrival) override;
  void on_closed(Link& link, const Outcome& cause, bool fenced) override;
  Outcome notify(Notification notification);
  std::shared_ptr<const Sides> sides();
  std::vector<std::shared_ptr<Guest>> guests();

  const pid_t process_;
  std::once_flag closed_;
  std::mutex mutex_;
  std::shared_ptr<const Sides> sides_ = std::make_shared<Sides>();
  std::vector<std::shared_ptr<Guest>> guests_;
  std::vector<Notification> notifications_;
  Event notified_;
  Hub hub_;
};

}  // namespace kvferry
