#pragma once

#include "kvferry/detail/grant.hpp"
#include "kvferry/interrupt.hpp"
#include "kvferry/outcome.hpp"

namespace kvferry {

inline Outcome interrupted_outcome() { return {Status::cancelled, "the call was interrupted"}; }

/// Calls `wait_until(time)`, which must hold no lock when it returns, until that gives true. False at the
/// deadline, or once the thread is interrupted.
bool wait_unless_interrupted(Clock::time_point deadline, auto wait_until) {
  if (!Interruptible::present()) return wait_until(deadline);
  while (true) {
    const Clock::time_point until = std::min(deadline, Clock::now() + Interruptible::period);
    if (wait_until(until)) return true;
    if (until == deadline || Interruptible::interrupted()) return false;
  }
}

}  // namespace kvferry
