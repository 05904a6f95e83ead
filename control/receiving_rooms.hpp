// The receiver's half of the room protocol: one entry, named by its window, for each room and sender.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "control/actions.hpp"

namespace kvferry::control {

/// The space that a rank offers for a room.
struct Grant {
  std::vector<Extent> extents{};
  wire::Bytes terms{};  ///< Never empty.
};

struct Meeting {
  LinkId link = 0;
  Transport transport = Transport::automatic;
  bool direct = false;  ///< The sender's writes land without our CPU, so a closed window does not stop them.
  std::uint32_t rank = 0;
  Fanout fanout{};
  SenderPlace sender{};
};

/// Whoever stages rooms. Each room gets on_ended() and then on_left(), once each, and they may call back in.
class RoomOwner {
 public:
  RoomOwner() = default;
  RoomOwner(const RoomOwner&) = delete;
  RoomOwner& operator=(const RoomOwner&) = delete;
  virtual ~RoomOwner() = default;

  /// A chunk and all those before it are in. Throws Error to fail the room, as it must if the chunk is the
  /// last and the bytes so far are not what was granted.
  virtual void on_chunk(WindowId window, const Mark& mark, std::uint64_t bytes_so_far) = 0;
  virtual void on_ended(WindowId window, const Outcome& outcome, Transport transport,
                        Clock::time_point now) = 0;
  /// Unless `safe`, the grant could not be proved out of the sender's reach, and never will be.
  virtual void on_left(WindowId window, bool safe, Clock::time_point now) = 0;
};

class ReceivingRooms {
 public:
  /// The sender ends a room that we wait for, since it knows who is missing. It has this long to say so.
  static constexpr std::chrono::milliseconds grace{250};

  ReceivingRooms(const Deadlines& deadlines, RoomOwner& owner, Actions& actions)
      : deadlines_(deadlines), owner_(owner), actions_(actions) {}

  void open(WindowId window, RoomId room, std::string bootstrap, Clock::time_point now);
  /// A further sender of an open room, which has been found already.
  void open_beside(WindowId window, WindowId sibling);
  /// These two do nothing to a room that has ended.
  void grant(WindowId window, Grant grant, Clock::time_point now);
  void fail(WindowId window, const Outcome& outcome, Clock::time_point now);

  void on_met(WindowId window, const Meeting& meeting, Clock::time_point now);
  void on_unreachable(WindowId window, const Outcome& cause, Clock::time_point now);
  /// The bootstrap server says that the room has ended.
  void on_over(WindowId window, const Outcome& outcome, Clock::time_point now);
  void on(LinkId link, const Message& message, Clock::time_point now);
  /// A write has been placed, or refused. Gives what its sender is told, or nothing for a room that is not
  /// open.
  std::optional<Outcome> on_arrival(LinkId link, const Mark& mark, std::uint64_t bytes,
                                    const Outcome& placement, Clock::time_point now);
  void on_link_closed(LinkId link, const Outcome& cause, bool fenced, Clock::time_point now);
  /// The window lies on a GPU, where closing it does not stop a kernel that was launched. So if the room
  /// fails, it does not leave before on_kernels_ended().
  void expect_kernels(WindowId window);
  void on_kernels_ended(WindowId window, Clock::time_point now);
  /// `trouble` says what, if anything, is wrong with a bootstrap server.
  void tick(Clock::time_point now, const std::function<std::string(const std::string&)>& trouble);

  [[nodiscard]] bool is_open(WindowId window) { return find_open(window) != nullptr; }
  /// Whether a room that has not left yet was ended by its sender's word, which may echo another rank's.
  [[nodiscard]] bool was_told(WindowId window) const { return rooms_.at(window).told; }
  [[nodiscard]] std::vector<OpenRoom> open_rooms() const;
  [[nodiscard]] std::size_t size() const { return rooms_.size(); }

 private:
  struct Room {
    RoomId id = 0;
    std::string bootstrap{};
    Clock::time_point opened{};
    Clock::time_point deadline{};        // Once it has a grant.
    Awaiting awaiting = Awaiting::data;  // Once it has asked.
    std::string unreachable{};
    std::optional<Meeting> meeting{};
    std::optional<Grant> grant{};
    bool told = false;
    bool kernels = false;
    std::optional<bool> leaving{};  // Whether safely, once only kernels keep it.
    std::uint64_t bytes = 0;
    std::uint32_t next_chunk = 0;
    std::map<std::uint32_t, Mark> early_chunks{};

    [[nodiscard]] bool asked() const { return meeting && grant; }
  };

  Room* find_open(WindowId window);
  void ask(WindowId window, Room& room, Clock::time_point now);
  /// True once every chunk is in. Throws Error.
  bool count_chunk(Room& room, const Mark& mark);
  void end(WindowId window, const Outcome& outcome, bool safe, Clock::time_point now);
  void leave(WindowId window, bool safe, Clock::time_point now);
  [[nodiscard]] std::string overdue(const Room& room, Clock::time_point now) const;

  const Deadlines deadlines_;
  RoomOwner& owner_;
  Actions& actions_;
  std::unordered_map<WindowId, Room> rooms_;
};

}  // namespace kvferry::control
