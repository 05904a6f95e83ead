// What the rules ask the engine to do, in order. The rules have no I/O, thread or clock of their own.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "control/messages.hpp"
#include "kvferry/batch.hpp"

namespace kvferry::control {

struct Send {
  LinkId link = 0;
  Message message{};
};

/// Rooms are open on the link, so a silent peer is a lost one.
struct ExpectLife {
  LinkId link = 0;
};

/// Cut the link: it is the only way left to stop writes on it.
struct Fence {
  LinkId link = 0;
};

/// Reported back through SendingRooms::on_written().
struct Write {
  LinkId link = 0;
  RoomId room = 0;
  Mark mark{};
  std::shared_ptr<const Batch> batch{};
};

struct StopWrites {
  LinkId link = 0;
  WindowId window = no_window;
};

/// Tell the bootstrap server that we send this room.
struct Claim {
  RoomId room = 0;
};

/// Tell it that we no longer do.
struct Release {
  RoomId room = 0;
  Outcome outcome{};
};

/// Find the room's sender and connect. Reported back through on_met(), on_unreachable() or on_over().
struct Locate {
  WindowId window = no_window;
  std::string bootstrap{};
  RoomId room = 0;
  bool again = false;
};

/// Stop looking, and leave the outcome at the bootstrap server.
struct Abandon {
  WindowId window = no_window;
  std::string bootstrap{};
  RoomId room = 0;
  Outcome outcome{};
};

/// What is cached of this server's senders may be out of date.
struct Forget {
  std::string bootstrap{};
};

/// These two are done before anyone can see the state that follows them.
struct OpenWindow {
  WindowId window = no_window;
  LinkId link = 0;
  std::vector<Extent> extents{};
};

struct CloseWindow {
  WindowId window = no_window;
  bool awaited = false;  ///< Then it is reported back through ReceivingRooms::on_kernels_ended().
};

using Action = std::variant<Send, ExpectLife, Fence, Write, StopWrites, Claim, Release, Locate, Abandon,
                            Forget, OpenWindow, CloseWindow>;
using Actions = std::vector<Action>;

/// On each side of an engine.
inline constexpr std::size_t max_open_rooms = 1 << 18;
inline constexpr std::uint32_t max_chunks = 1 << 16;

}  // namespace kvferry::control
