// Lets a program answer Ctrl-C while it waits. Threads: an Interruptible belongs to the thread that made it.
#pragma once

#include <chrono>
#include <functional>

#include "kvferry/export.hpp"

namespace kvferry {

/// While one lives, its thread's blocking calls ask `wanted` once a period, with no lock held. From the first
/// yes on, they end early:
///
/// - A wait that takes a timeout returns as if that had passed, and its work carries on.
/// - Peer::write and Peer::read cut their link, and return `cancelled` once the memory is out of use.
/// - Looking up a peer, and passing GPU descriptors, throw Error.
/// - Forming a group, its collective calls and its destructor fail the group, on all ranks.
///
/// What waits only until memory is out of use, such as closing an engine or a region, is never cut short.
class KVFERRY_API Interruptible {
 public:
  static constexpr std::chrono::milliseconds period{50};

  explicit Interruptible(std::function<bool()> wanted);
  Interruptible(const Interruptible&) = delete;
  Interruptible& operator=(const Interruptible&) = delete;
  ~Interruptible();

  // For the library's own waits.

  /// Whether this thread has one.
  [[nodiscard]] static bool present();
  /// Asks it, unless it has already said yes or was asked less than a period ago.
  [[nodiscard]] static bool interrupted();

 private:
  std::function<bool()> wanted_;
  Interruptible* outer_;
  std::chrono::steady_clock::time_point next_question_{};
  bool interrupted_ = false;
};

}  // namespace kvferry
