// The sender's half of the room protocol.
#pragma once

#include <any>
#include <functional>
#include <optional>
#include <span>
#include <unordered_map>
#include <vector>

#include "control/actions.hpp"
#include "control/ended_rooms.hpp"

namespace kvferry::control {

/// What one receiver gets of a chunk.
struct Delivery {
  Batch batch{};
  std::string note{};
};

struct Chunk {
  /// Gives a delivery for each ask, or throws Error, and then no byte moves. `memo` starts empty, and is
  /// kept from one of the room's chunks to the next.
  std::function<std::vector<Delivery>(std::span<const Ask* const> asks, std::any& memo)> plan{};
  bool last = true;
  /// If given, this chunk and those after it wait until it is true at an on_ready().
  std::function<bool()> ready{};
};

class SendingRooms {
 public:
  /// Throws Error for a rank outside its size.
  SendingRooms(SenderConfig config, const Deadlines& deadlines, Actions& actions);

  /// False if the room was begun before. Throws Error for another DP group's room, or past max_open_rooms.
  bool begin(RoomId id, Clock::time_point now);
  /// Throws Error if the room was not begun, or has had its last chunk.
  void send(RoomId id, Chunk chunk, Clock::time_point now);
  void fail(RoomId id, const Outcome& outcome, Clock::time_point now);
  void fail_all(const Outcome& outcome, Clock::time_point now);

  void on(LinkId link, Transport transport, Ask ask, Clock::time_point now);
  void on(LinkId link, const Stop& stop, Clock::time_point now);
  void on_ready(RoomId id, Clock::time_point now);
  /// A Write has its outcome, and its source is free.
  void on_written(RoomId id, LinkId link, WindowId window, const Outcome& outcome, Clock::time_point now);
  /// The bootstrap server says that the room cannot go ahead.
  void on_called_off(RoomId id, const Outcome& outcome, Clock::time_point now);
  void on_link_closed(LinkId link, const Outcome& cause, Clock::time_point now);
  /// `trouble` says what, if anything, keeps receivers from finding us.
  void tick(Clock::time_point now, const std::function<std::string()>& trouble);

  std::vector<Concluded> take_concluded() { return std::exchange(concluded_, {}); }
  [[nodiscard]] bool has_concluded() const { return !concluded_.empty(); }
  [[nodiscard]] std::vector<OpenRoom> open_rooms() const;
  [[nodiscard]] bool empty() const { return rooms_.empty(); }

 private:
  struct Receiver {
    LinkId link = 0;
    Ask ask{};
    Clock::time_point deadline{};
    std::uint32_t open_writes = 0;
    bool owed_drained = false;

    [[nodiscard]] bool has_asked() const { return !ask.terms.empty(); }
  };

  struct Room {
    bool begun = false;
    Clock::time_point deadline = Clock::time_point::max();
    std::vector<Receiver> receivers{};
    Transport transport = Transport::automatic;
    std::vector<Chunk> unwritten{};
    std::any memo{};
    std::uint32_t written_chunks = 0;
    bool has_last_chunk = false;
    bool owes_progress = false;
    std::optional<Outcome> failure{};  // It stays open only until its writes have stopped.

    Receiver* find(LinkId link, WindowId window);
    [[nodiscard]] bool everyone_came() const;
    [[nodiscard]] bool everyone_asked() const;
    [[nodiscard]] bool writing() const;
    [[nodiscard]] Awaiting awaiting() const;
    [[nodiscard]] Clock::time_point next_deadline() const;
    [[nodiscard]] bool all_written() const { return has_last_chunk && unwritten.empty(); }
  };

  using Rooms = std::unordered_map<RoomId, Room>;

  [[nodiscard]] std::optional<Outcome> misdirection(const Ask& ask) const;
  [[nodiscard]] std::optional<Outcome> refusal(LinkId link, const Ask& ask);
  void write_what_is_ready(Rooms::iterator entry, Clock::time_point now);
  void write(Rooms::iterator entry, const Chunk& chunk);
  void fail(Rooms::iterator entry, const Outcome& outcome, Clock::time_point now);
  void conclude_if_done(Rooms::iterator entry, Clock::time_point now);
  void check_time(Rooms::iterator entry, Clock::time_point now, const std::function<std::string()>& trouble);
  static std::string awaited(const Room& room);

  const SenderConfig config_;
  const Deadlines deadlines_;
  Actions& actions_;
  Rooms rooms_;
  std::size_t begun_rooms_ = 0;  // Limited apart, so that no receiver can use up what begin() needs.
  EndedRooms ended_;
  std::vector<Concluded> concluded_;
};

}  // namespace kvferry::control
