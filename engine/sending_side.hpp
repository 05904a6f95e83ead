#pragma once

#include "bootstrap/client.hpp"
#include "control/sending_rooms.hpp"
#include "engine/room_side.hpp"
#include "kvferry/ready.hpp"

namespace kvferry {

/// Runs the sender's half of the room protocol, whatever the chunks hold.
class SendingSide : public RoomSide {
 public:
  /// Joins the engine, and lets receivers find it. Throws Error for a bad configuration.
  static std::shared_ptr<SendingSide> open(const std::shared_ptr<EngineCore>& core,
                                           const SenderConfig& config);
  SendingSide(std::shared_ptr<EngineCore> core, SenderConfig config);

  bool begin(RoomId room);
  void send(RoomId room, control::Chunk chunk, const std::optional<Ready>& ready);
  void fail(RoomId room, std::string reason);
  std::vector<Concluded> concluded();
  std::vector<OpenRoom> open_rooms();

  [[nodiscard]] const SenderConfig& config() const { return config_; }

  [[nodiscard]] bool sends() const override { return true; }
  void on_message(Link& link, control::Message& message) override;
  void on_link_closed(LinkId link, const Outcome& cause, bool fenced) override;
  void tick() override;

 private:
  void end_rooms(const Outcome& outcome, Clock::time_point now) override { rooms_.fail_all(outcome, now); }
  bool has_rooms() override { return !rooms_.empty(); }
  bool has_news() override { return rooms_.has_concluded(); }
  void perform_own(control::Action& action) override;
  void stop_bootstrap_client() override { publisher_.reset(); }
  void publish();
  void write(control::Write& write);

  const SenderConfig config_;
  control::SendingRooms rooms_;
  std::unique_ptr<bootstrap::Publisher> publisher_;
};

}  // namespace kvferry
