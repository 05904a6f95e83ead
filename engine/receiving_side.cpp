#include "engine/receiving_side.hpp"

#include <algorithm>

namespace kvferry {

ReceivingSide::ReceivingSide(std::shared_ptr<EngineCore> core, const MakeIntake& make_intake)
    : RoomSide(std::move(core)),
      intake_(make_intake(hub().config().deadlines, actions_,
                          [this](std::size_t count) { return hub().registry().new_window_ids(count); })),
      locator_(std::make_unique<bootstrap::Locator>(
          hub().secret(), [this](WindowId window, const auto& senders, const Outcome& outcome) {
            on_found(window, senders, outcome);
          })) {}

Poll ReceivingSide::poll() {
  return apply([&](Clock::time_point) {
    news_.reset();
    return intake_->poll();
  });
}

void ReceivingSide::end_rooms(const Outcome& outcome, Clock::time_point now) {
  const Poll staged = intake_->poll();
  for (std::size_t i = staged.requests.size(); i-- > 0;) {  // From the last, so that no freed slot is leased.
    if (staged.codes[i] == Poll::receiving) intake_->fail(staged.requests[i], outcome, now);
  }
}

// A room that leaves may hand its slot to the next, which opens a window.
void ReceivingSide::keep_windows() {
  for (bool again = true; std::exchange(again, false);) {
    std::erase_if(actions_, [this](control::Action& action) { return perform_on_window(action); });
    std::erase_if(draining_, [&](const auto& entry) {
      if (!entry.second.over()) return false;
      intake_->rooms().on_kernels_ended(entry.first, Clock::now());
      return again = true;
    });
  }
}

bool ReceivingSide::perform_on_window(control::Action& action) {
  if (auto* open = std::get_if<control::OpenWindow>(&action)) {
    const auto on_gpu = [](const Extent& extent) {
      return whereabouts_of(extent.region).place != host_place;
    };
    if (std::ranges::any_of(open->extents, on_gpu)) intake_->rooms().expect_kernels(open->window);
    hub().registry().open_window(open->window, open->link, std::move(open->extents));
    return true;
  }
  const auto* close = std::get_if<control::CloseWindow>(&action);
  if (close == nullptr) return false;
  cuda::Pending kernels = hub().registry().close_window(close->window);
  if (close->awaited) {
    draining_.emplace(close->window, std::move(kernels));
  } else {
    kernels.wait();  // There are none, unless a sender wrote on after the chunk that landed the room.
  }
  return true;
}

void ReceivingSide::perform_own(control::Action& action) {
  if (const auto* abandon = std::get_if<control::Abandon>(&action)) {
    return locator_->abandon(abandon->window, bootstrap::parse_url(abandon->bootstrap), abandon->room,
                             abandon->outcome);
  }
  if (const auto* forget = std::get_if<control::Forget>(&action))
    return locator_->forget(bootstrap::parse_url(forget->bootstrap));
  const auto& locate = std::get<control::Locate>(action);
  const Address server = bootstrap::parse_url(locate.bootstrap);
  if (locate.again) {
    locator_->locate_again(locate.window, server, locate.room);
  } else if (const auto senders = locator_->cached(server, locate.room);
             senders && hub().is_linked_to_any(senders->ranks)) {  // Otherwise they may have restarted.
    on_found(locate.window, senders, {});
  } else {
    locator_->locate(locate.window, server, locate.room);
  }
}

void ReceivingSide::on_found(WindowId window, const bootstrap::Locator::Senders& senders,
                             const Outcome& outcome) {
  if (!senders) return apply([&](Clock::time_point now) { intake_->rooms().on_over(window, outcome, now); });
  const control::SenderSizes sizes{static_cast<std::uint32_t>(senders->ranks.size() / senders->pp_size),
                                   senders->pp_size};
  for (const control::Leg& leg :
       apply([&](Clock::time_point now) { return intake_->on_found(window, sizes, now); })) {
    const std::shared_ptr<Link> link = hub().link_to(senders->ranks.at(leg.sender));
    const control::Meeting meeting{.rank = leg.rank, .fanout = leg.fanout, .sender = {leg.sender, sizes}};
    link->when_open(
        [self = std::static_pointer_cast<ReceivingSide>(shared_from_this()), own = leg.window, meeting,
         raw = link.get()](const Outcome& opened) { self->on_connected(own, meeting, *raw, opened); });
  }
}

void ReceivingSide::on_connected(WindowId window, control::Meeting meeting, const Link& link,
                                 const Outcome& outcome) {
  apply([&](Clock::time_point now) {
    // Checked under the lock: a link that is not closing yet will tell us when it has closed.
    if (!link.closing()) {
      meeting.link = link.id();
      meeting.transport = link.transport();
      meeting.direct = link.direct();
      return intake_->rooms().on_met(window, meeting, now);
    }
    const bool was_open = link.transport() != Transport::automatic;
    intake_->rooms().on_unreachable(window,
                                    was_open ? Outcome{Status::peer_lost, "the link closed"} : outcome, now);
  });
}

void ReceivingSide::on_message(Link& link, control::Message& message) {
  apply([&](Clock::time_point now) { intake_->rooms().on(link.id(), message, now); });
}

std::optional<Outcome> ReceivingSide::on_arrival(Link& link, const Arrival& arrival) {
  return apply([&](Clock::time_point now) {
    return intake_->rooms().on_arrival(link.id(), arrival.mark, arrival.bytes, arrival.outcome, now);
  });
}

void ReceivingSide::on_link_closed(LinkId link, const Outcome& cause, bool fenced) {
  apply([&](Clock::time_point now) { intake_->rooms().on_link_closed(link, cause, fenced, now); });
}

void ReceivingSide::tick() {
  const auto trouble = [this](const std::string& url) {
    return locator_->trouble(bootstrap::parse_url(url));
  };
  apply([&](Clock::time_point now) { intake_->rooms().tick(now, trouble); });
}

}  // namespace kvferry
