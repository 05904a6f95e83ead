// The waits that an Interruptible ends early. Both return false then, and at the deadline.
#pragma once

#include <optional>

#include "support/interrupt.hpp"
#include "transport/reactor.hpp"

namespace kvferry {

/// `waiter` is used up by the first period, so that the progress thread works while the thread is asked.
inline bool wait_for(Reactor& reactor, std::optional<Reactor::Waiter>& waiter, Event& event,
                     Clock::time_point deadline = Clock::time_point::max()) {
  return wait_unless_interrupted(deadline, [&](Clock::time_point until) {
    const bool set = waiter ? waiter->wait(event, until) : reactor.wait(event, until);
    waiter.reset();
    return set;
  });
}

inline bool wait_for(Reactor& reactor, Event& event, Clock::time_point deadline = Clock::time_point::max()) {
  std::optional<Reactor::Waiter> none;
  return event.is_set() || wait_for(reactor, none, event, deadline);
}

}  // namespace kvferry
