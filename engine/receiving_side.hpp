#pragma once

#include <map>

#include "bootstrap/client.hpp"
#include "control/intake.hpp"
#include "engine/room_side.hpp"

namespace kvferry {

/// Runs the receiver's half of the room protocol.
class ReceivingSide : public RoomSide {
 public:
  using MakeIntake = std::function<std::unique_ptr<control::Intake>(const Deadlines&, control::Actions&,
                                                                    control::NewWindows)>;

  /// Throws Error for a bad configuration.
  template <class Intake>
  static std::shared_ptr<ReceivingSide> open(const std::shared_ptr<EngineCore>& core, const auto& config) {
    auto side = std::make_shared<ReceivingSide>(
        core, [&](const Deadlines& deadlines, control::Actions& actions, auto new_windows) {
          return std::make_unique<Intake>(config, deadlines, actions, std::move(new_windows));
        });
    core->attach(side);
    return side;
  }
  ReceivingSide(std::shared_ptr<EngineCore> core, const MakeIntake& make_intake);

  Poll poll();
  /// The intake may be used only inside apply().
  using RoomSide::apply;
  control::Intake& intake() { return *intake_; }

  [[nodiscard]] bool sends() const override { return false; }
  void on_message(Link& link, control::Message& message) override;
  std::optional<Outcome> on_arrival(Link& link, const Arrival& arrival) override;
  void on_link_closed(LinkId link, const Outcome& cause, bool fenced) override;
  void tick() override;

 private:
  void end_rooms(const Outcome& outcome, Clock::time_point now) override;
  bool has_rooms() override { return intake_->rooms().size() > 0; }
  bool awaits_kernels() override { return !draining_.empty(); }
  bool has_news() override { return intake_->take_news(); }
  void keep_windows() override;
  /// False if the action is not about a window.
  bool perform_on_window(control::Action& action);
  void perform_own(control::Action& action) override;
  void stop_bootstrap_client() override { locator_.reset(); }
  void on_found(WindowId window, const bootstrap::Locator::Senders& senders, const Outcome& outcome);
  void on_connected(WindowId window, control::Meeting meeting, const Link& link, const Outcome& outcome);

  const std::unique_ptr<control::Intake> intake_;
  std::unique_ptr<bootstrap::Locator> locator_;
  std::map<WindowId, cuda::Pending> draining_;  // Closed, with kernels that may still write there.
};

}  // namespace kvferry
