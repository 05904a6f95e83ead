#include "engine/core.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include "engine/room_side.hpp"
#include "engine/waiting.hpp"
#include "support/log.hpp"

namespace kvferry {

EngineCore::EngineCore(const EngineConfig& config) : process_(getpid()), hub_(config, *this) {
  hub_.start([this] {
    const auto all = sides();
    for (const auto& side : *all) side->tick();
    for (const auto& guest : guests()) guest->tick();
  });
}

void EngineCore::close() {
  std::call_once(closed_, [this] {
    const auto all = sides();
    for (const auto& side : *all) side->end_all({Status::cancelled, "the engine was closed"});
    hub_.close();
  });
}

bool EngineCore::leak_if_forked(std::shared_ptr<void> object) const {
  if (getpid() == process_) return false;
  static auto* const leaked = new std::vector<std::shared_ptr<void>>;
  leaked->push_back(std::move(object));
  return true;
}

std::shared_ptr<const EngineCore::Sides> EngineCore::sides() {
  const std::lock_guard lock(mutex_);
  return sides_;
}

void EngineCore::attach(const std::shared_ptr<RoomSide>& side) {
  const std::lock_guard lock(mutex_);
  if (side->sends() && std::ranges::any_of(*sides_, &RoomSide::sends)) {
    throw Error(Status::invalid_argument, "this engine already has a sender");
  }
  auto more = std::make_shared<Sides>(*sides_);
  more->push_back(side);
  sides_ = std::move(more);
}

void EngineCore::detach(const RoomSide& side) {
  const std::lock_guard lock(mutex_);
  auto fewer = std::make_shared<Sides>(*sides_);
  std::erase_if(*fewer, [&](const auto& other) { return other.get() == &side; });
  sides_ = std::move(fewer);
}

std::vector<std::shared_ptr<Guest>> EngineCore::guests() {
  const std::lock_guard lock(mutex_);
  return guests_;
}

void EngineCore::admit(std::shared_ptr<Guest> guest) {
  const std::lock_guard lock(mutex_);
  guests_.push_back(std::move(guest));
}

void EngineCore::dismiss(const Guest& guest) {
  const std::lock_guard lock(mutex_);
  std::erase_if(guests_, [&](const auto& other) { return other.get() == &guest; });
}

void EngineCore::on_message(Link& link, std::span<const std::byte> bytes) {
  if (!bytes.empty() && bytes.front() == Guest::mark) {
    for (const auto& guest : guests()) guest->on_message(bytes.subspan(1));
    return;
  }
  auto message = wire::decode<control::Message>(bytes);
  const bool for_sender = control::is_for_sender(message);
  const auto all = sides();
  for (const auto& side : *all) {
    if (side->sends() != for_sender) continue;
    side->on_message(link, message);
    if (for_sender) return;
  }
  if (const auto* ask = std::get_if<control::Ask>(&message)) {
    const Outcome gone{Status::cancelled, fmt::format("room {}: the engine at {} has no sender", ask->room,
                                                      hub_.address().text())};
    link.send(wire::encode(control::Message(control::Ended{ask->window, gone})));
  } else if (const auto* stop = std::get_if<control::Stop>(&message);
             stop != nullptr && stop->wants_drained) {
    link.send(wire::encode(control::Message(control::Drained{stop->window})));
  }
}

std::optional<Outcome> EngineCore::on_arrival(Link& link, const Arrival& arrival) {
  if (arrival.mark.window == no_window) {
    return arrival.outcome.landed() ? notify({link.peer(), arrival.mark.note}) : arrival.outcome;
  }
  const auto all = sides();
  for (const auto& side : *all) {
    if (std::optional<Outcome> answer = side->on_arrival(link, arrival)) return answer;
  }
  return std::nullopt;  // The room has ended, and its Stop, which has the reason, ends the write.
}

void EngineCore::on_closed(Link& link, const Outcome& cause, bool fenced) {
  if (!fenced)
    log::warning("the link with {} could not be fenced; memory granted to it stays held", link.peer());
  const auto all = sides();
  for (const auto& side : *all) side->on_link_closed(link.id(), cause, fenced);
  for (const auto& guest : guests()) guest->on_link_closed(link.id(), cause);
}

Outcome EngineCore::notify(Notification notification) {
  constexpr std::size_t max_unread = 1 << 16;
  const std::lock_guard lock(mutex_);
  if (notifications_.size() == max_unread) {
    return {Status::too_large,
            fmt::format("the bytes landed, but the target has {} unread notifications", max_unread)};
  }
  notifications_.push_back(std::move(notification));
  notified_.set();
  return {};
}

std::vector<Notification> EngineCore::take_notifications(std::chrono::milliseconds timeout) {
  const Clock::time_point deadline = deadline_after(timeout);
  while (true) {
    const bool came = timeout.count() > 0 && wait_for(hub_.reactor(), notified_, deadline);
    const std::lock_guard lock(mutex_);
    if (came && notifications_.empty()) continue;  // Another thread took them.
    notified_.reset();
    return std::exchange(notifications_, {});
  }
}

}  // namespace kvferry
