#include "control/sending_rooms.hpp"

#include "control/taking.hpp"

namespace kvferry::test {
namespace {

constexpr RoomId room = 7;

// Rank r asks on link r + 1, under window r + 11.
struct Sender {
  void ask(std::uint32_t rank, std::uint32_t ranks, bool has_space = true, Patience patience = {600'000}) {
    rooms.on(rank + 1, Transport::tcp,
             Ask{room, rank + 11, rank, {0, ranks, ranks}, patience, wire::Bytes(has_space ? 1 : 0)}, now);
  }
  void send(bool last = true) {
    rooms.send(room, {[](auto asks, auto&) { return std::vector<Delivery>(asks.size()); }, last}, now);
  }
  void written(std::uint32_t rank, const Outcome& outcome = {}) {
    rooms.on_written(room, rank + 1, rank + 11, outcome, now);
  }
  void pass(Clock::duration time) {
    rooms.tick(now += time, [] { return ""; });
  }
  void start_writing(std::uint32_t ranks) {
    rooms.begin(room, now);
    send();
    for (std::uint32_t rank = 0; rank < ranks; ++rank) ask(rank, ranks);
    REQUIRE(take<Write>(actions).size() == ranks);
  }
  Outcome outcome() {
    const std::vector<Concluded> concluded = rooms.take_concluded();
    REQUIRE(concluded.size() == 1);
    return concluded.front().outcome;
  }

  Deadlines deadlines;
  Clock::time_point now;
  Actions actions;
  SendingRooms rooms{{}, deadlines, actions};
};

TEST_CASE_METHOD(Sender, "an ask that was meant for another rank is turned away, and the room goes on") {
  rooms.begin(room, now);
  send();
  const SenderPlace other = GENERATE(SenderPlace{1, {1, 1}}, SenderPlace{0, {2, 1}}, SenderPlace{0, {1, 2}});
  rooms.on(9, Transport::tcp, Ask{room, 9, 0, {}, {600'000}, wire::Bytes(1), other}, now);
  CHECK(take_one<Ended>(actions).outcome.status == Status::peer_lost);
  CHECK(take<Write>(actions).empty());
  ask(0, 1);
  CHECK(take<Write>(actions).size() == 1);
}

TEST_CASE_METHOD(Sender, "a send is ignored for as long as the room's outcome has not been taken") {
  rooms.begin(room, now);
  rooms.fail(room, {Status::failed, "early"}, now);
  pass(EndedRooms::lifetime * 2);
  send();
  CHECK(outcome().reason == "early");
}

TEST_CASE_METHOD(Sender, "nothing is written until the data is there and every rank has space") {
  ask(0, 2);
  ask(1, 2, false);
  rooms.begin(room, now);
  send();
  CHECK(take<Write>(actions).empty());
  ask(1, 2);
  CHECK(take<Write>(actions).size() == 2);
  ask(1, 2);
  CHECK(take<Write>(actions).empty());
  written(1);
  CHECK_FALSE(rooms.has_concluded());
  written(0);
  CHECK(outcome() == Outcome());
  CHECK(rooms.empty());
}

TEST_CASE_METHOD(Sender, "a failed room concludes only when its writes have stopped") {
  start_writing(2);
  rooms.on(1, Stop{room, 11, {Status::cancelled, "no more"}, true}, now);
  CHECK(take<StopWrites>(actions).size() == 2);
  CHECK(take<Ended>(actions).size() == 2);
  CHECK(take<Drained>(actions).empty());
  written(0, {Status::cancelled, "stopped"});
  CHECK(take_one<Drained>(actions).window == 11);
  pass(deadlines.fence);
  CHECK(take_one<Fence>(actions).link == 2);
  CHECK_FALSE(rooms.has_concluded());
  written(1);
  CHECK(outcome() == Outcome{Status::cancelled, "no more"});
}

TEST_CASE_METHOD(Sender, "a stop from someone else, or one that claims success, lands nothing") {
  start_writing(1);
  rooms.on(5, Stop{room, 11, {Status::cancelled, ""}, true}, now);
  CHECK(take<Drained>(actions).size() == 1);
  CHECK(take<StopWrites>(actions).empty());
  rooms.on(1, Stop{room, 11, {}}, now);
  written(0);
  CHECK(outcome().status == Status::failed);
}

TEST_CASE_METHOD(Sender, "a rank that has its rows may leave") {
  start_writing(2);
  written(0);
  rooms.on_link_closed(1, {Status::peer_lost, ""}, now);
  written(1);
  CHECK(outcome() == Outcome());
}

TEST_CASE_METHOD(Sender, "chunks are numbered, and the room ends with the last") {
  rooms.begin(room, now);
  send(false);
  ask(0, 1);
  CHECK_FALSE(take_one<Write>(actions).mark.last);
  written(0);
  CHECK_FALSE(rooms.has_concluded());
  send();
  CHECK(take_one<Write>(actions).mark.chunk == 1);
  CHECK(thrown_by([&] { send(); }).status == Status::invalid_argument);
  written(0);
  CHECK(outcome() == Outcome());
}

TEST_CASE_METHOD(Sender, "a full receiver is waited for under its own deadline") {
  rooms.begin(room, now);
  send();
  ask(0, 1, false, {300'000});
  pass(299s);
  CHECK_FALSE(rooms.has_concluded());
  pass(1s);
  CHECK(outcome() == Outcome{Status::timed_out, "room 7 ran out of time: receiver rank 0 had no space"});
}

TEST_CASE_METHOD(Sender, "a rank that has space waits as long as one that has none") {
  rooms.begin(room, now);
  ask(0, 2, true, {120'000});
  ask(1, 2, false, {300'000});
  pass(1s);
  const auto progress = take_one<Progress>(actions);
  CHECK((progress.window == 11 && progress.awaiting == Awaiting::space &&
         progress.patience.milliseconds == 299'000));
  pass(298s);
  ask(1, 2, true, {120'000});
  pass(119s);
  CHECK(rooms.open_rooms() == std::vector<OpenRoom>{{room, Awaiting::data}});
  pass(1s);
  CHECK(outcome().status == Status::timed_out);
}

TEST_CASE_METHOD(Sender, "moving bytes have their own deadline, which the receiver is told once") {
  start_writing(1);
  pass(1s);
  pass(1s);
  CHECK(take_one<Progress>(actions).patience.milliseconds == 59'000);
  pass(58s);
  CHECK(mentions(take_one<Ended>(actions).outcome.reason, "still moving"));
}

TEST_CASE_METHOD(Sender, "an absurd fan-out is refused, and opens no room") {
  ask(0, 1U << 31U);
  CHECK(take_one<Ended>(actions).outcome.status == Status::too_large);
  ask(2, 2);
  CHECK(take_one<Ended>(actions).outcome.status == Status::mismatch);
  CHECK(rooms.empty());
}

TEST_CASE_METHOD(Sender, "ended rooms are remembered, up to a time and a number") {
  rooms.on_called_off(room, {Status::cancelled, "gone"}, now);
  CHECK(rooms.begin(room, now));
  CHECK(outcome().reason == "gone");
  CHECK_FALSE(rooms.begin(room, now));
  SECTION("time") { pass(EndedRooms::lifetime); }
  SECTION("number") {
    for (RoomId other = 100; other < 100 + EndedRooms::capacity; ++other)
      rooms.on_called_off(other, {Status::failed}, now);
  }
  CHECK(rooms.begin(room, now));
  CHECK_FALSE(rooms.has_concluded());
}

TEST_CASE("a message cut short, or of an unknown kind, is refused") {
  wire::Bytes bytes = wire::encode(Message(Ask{room, 11, 0, {}, {}, wire::Bytes(9)}));
  CHECK(std::get<Ask>(wire::decode<Message>(bytes)).terms.size() == 9);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    CHECK(thrown_by([&] { wire::decode<Message>(std::span(bytes).first(size)); }).status == Status::mismatch);
  }
  bytes[0] = std::byte{99};
  CHECK(thrown_by([&] { wire::decode<Message>(bytes); }).status == Status::mismatch);
}

}  // namespace
}  // namespace kvferry::test
