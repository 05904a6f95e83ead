#include "engine/sending_side.hpp"

#include "support/log.hpp"

namespace kvferry {

std::shared_ptr<SendingSide> SendingSide::open(const std::shared_ptr<EngineCore>& core,
                                               const SenderConfig& config) {
  auto side = std::make_shared<SendingSide>(core, config);
  core->attach(side);
  try {
    side->publish();
  } catch (const Error& error) {
    side->close(error.outcome());
    throw;
  }
  return side;
}

SendingSide::SendingSide(std::shared_ptr<EngineCore> core, SenderConfig config)
    : RoomSide(std::move(core)),
      config_(std::move(config)),
      rooms_(config_, hub().config().deadlines, actions_) {}

void SendingSide::publish() {
  const auto called_off = [this](RoomId room, const Outcome& outcome) {
    apply([&](Clock::time_point now) { rooms_.on_called_off(room, outcome, now); });
  };
  // Under the lock, because the progress thread and the publisher's own may already be calling.
  apply([&](Clock::time_point) {
    publisher_ = std::make_unique<bootstrap::Publisher>(config_, hub().address(), hub().secret(), called_off);
  });
}

bool SendingSide::begin(RoomId room) {
  return apply([&](Clock::time_point now) { return rooms_.begin(room, now); });
}

void SendingSide::send(RoomId room, control::Chunk chunk, const std::optional<Ready>& ready) {
  if (ready) chunk.ready = [signal = *ready] { return signal.is_set(); };
  apply([&](Clock::time_point now) { rooms_.send(room, std::move(chunk), now); });
  if (!ready) return;
  ready->then([this, alive = weak_from_this(), room] {
    if (const auto held = alive.lock()) apply([&](Clock::time_point now) { rooms_.on_ready(room, now); });
  });
}

std::vector<OpenRoom> SendingSide::open_rooms() {
  return apply([&](Clock::time_point) { return rooms_.open_rooms(); });
}

void SendingSide::fail(RoomId room, std::string reason) {
  apply([&](Clock::time_point now) { rooms_.fail(room, {Status::failed, std::move(reason)}, now); });
}

std::vector<Concluded> SendingSide::concluded() {
  return apply([&](Clock::time_point) {
    news_.reset();
    return rooms_.take_concluded();
  });
}

void SendingSide::on_message(Link& link, control::Message& message) {
  apply([&](Clock::time_point now) {
    if (auto* ask = std::get_if<control::Ask>(&message)) {
      rooms_.on(link.id(), link.transport(), std::move(*ask), now);
    } else {
      rooms_.on(link.id(), std::get<control::Stop>(message), now);
    }
  });
}

void SendingSide::on_link_closed(LinkId link, const Outcome& cause, bool /*fenced*/) {
  apply([&](Clock::time_point now) { rooms_.on_link_closed(link, cause, now); });
}

void SendingSide::tick() {
  apply([&](Clock::time_point now) {
    rooms_.tick(now, [this] { return publisher_ ? publisher_->trouble() : ""; });
  });
}

void SendingSide::perform_own(control::Action& action) {
  if (auto* started = std::get_if<control::Write>(&action)) {
    write(*started);
  } else if (const auto* stop = std::get_if<control::StopWrites>(&action)) {
    if (const auto link = hub().find(stop->link))
      link->stop_writes(stop->window, {Status::cancelled, "the room has ended"});
  } else if (const auto* claim = std::get_if<control::Claim>(&action)) {
    publisher_->claim(claim->room);
  } else if (const auto* release = std::get_if<control::Release>(&action)) {
    if (!release->outcome.landed())
      log::info("sending room {} ended as {}", release->room, to_string(release->outcome));
    publisher_->release(release->room, release->outcome);
  }
}

void SendingSide::write(control::Write& write) {
  auto done = [self = std::static_pointer_cast<SendingSide>(shared_from_this()), room = write.room,
               link = write.link, window = write.mark.window](const Outcome& outcome) {
    self->apply([&](Clock::time_point now) { self->rooms_.on_written(room, link, window, outcome, now); });
  };
  const std::shared_ptr<Link> link = hub().find(write.link);
  if (!link) return done({Status::peer_lost, "the link to the receiver has closed"});
  link->submit({.local = &write.batch->local(),
                .remote = &write.batch->remote(),
                .owner = write.batch,
                .mark = std::move(write.mark),
                .done = std::move(done)});
}

}  // namespace kvferry
