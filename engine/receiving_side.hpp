#pragma once

#include "bootstrap/client.hpp"
#include "control/embedding_intake.hpp"
#include "engine/room_side.hpp"

namespace kvferry {

/// Runs the receiver's half of the room protocol.
class ReceivingSide : public RoomSide {
 public:
  /// Throws Error for a bad configuration.
  ReceivingSide(std::shared_ptr<EngineCore> core, const EmbeddingReceiverConfig& config);

  void stage(RequestId request, std::span<const EmbeddingItem> items);
  Poll poll();
  /// Runs `use(intake, now)` as one event.
  auto with_intake(auto use) {
    return apply([&](Clock::time_point now) { return use(intake_, now); });
  }

  [[nodiscard]] bool sends() const override { return false; }
  void on_message(Link& link, control::Message& message) override;
  std::optional<Outcome> on_arrival(Link& link, const Arrival& arrival) override;
  void on_link_closed(LinkId link, const Outcome& cause, bool fenced) override;
  void tick() override;

 private:
  void end_rooms(const Outcome& outcome, Clock::time_point now) override;
  bool has_rooms() override { return intake_.rooms().size() > 0; }
  bool has_news() override { return intake_.take_news(); }
  void perform_own(control::Action& action) override;
  void stop_bootstrap_client() override { locator_.reset(); }
  void on_found(WindowId window, const bootstrap::Locator::Senders& senders, const Outcome& outcome);
  void on_connected(WindowId window, const Link& link, control::Fanout fanout, const Outcome& outcome);

  const std::uint32_t tp_size_;
  const std::uint32_t tp_rank_;
  control::EmbeddingIntake intake_;
  std::unique_ptr<bootstrap::Locator> locator_;
};

}  // namespace kvferry
