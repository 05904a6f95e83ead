#include "control/embedding_intake.hpp"
#include "control/embedding_plan.hpp"
#include "control/taking.hpp"

namespace kvferry::test {
namespace {

constexpr LinkId link = 1;
constexpr std::uint64_t item_bytes = 64;

// Two slots. An item's window, room and index are all its number.
struct Receiver {
  void stage(RequestId request, std::uint32_t count) {
    std::vector<EmbeddingItem> items;
    for (std::uint32_t number = 1; number <= count; ++number) items.push_back({number, "server", number, 2});
    intake.stage(request, items, now);
  }
  void meet(WindowId window, bool direct = false) {
    intake.rooms().on_met(window, {link, Transport::tcp, direct}, now);
  }
  std::optional<Outcome> arrive(const Mark& mark, std::uint64_t bytes = item_bytes) {
    return intake.rooms().on_arrival(link, mark, bytes, {}, now);
  }
  void pass(Clock::duration time) {
    intake.rooms().tick(now += time, [](const auto&) { return ""; });
  }
  Settled settle() { return intake.settle(intake.poll(), now); }
  [[nodiscard]] SlotCounts slots() const { return intake.slots().counts(); }

  Deadlines deadlines;
  Clock::time_point now;
  Actions actions;
  EmbeddingIntake intake{
      {.pool = {{5, 200}, 100}, .hidden = 8, .dtype = DType::float32}, deadlines, actions, [](std::size_t) {
        return 1;
      }};
  const Outcome cancelled{Status::cancelled, "no more"};
};

TEST_CASE("shards cover the rows once, in order, and differ by at most one") {
  CHECK((shard_of(10, 3, 0) == Shard{0, 4} && shard_of(10, 3, 1) == Shard{4, 3} &&
         shard_of(10, 3, 2) == Shard{7, 3}));
  for (std::uint64_t rows = 0; rows < 20; ++rows) {
    for (std::uint32_t ranks = 1; ranks < 10; ++ranks) {
      std::uint64_t next = 0;
      for (std::uint32_t rank = 0; rank < ranks; ++rank) {
        const Shard shard = shard_of(rows, ranks, rank);
        REQUIRE((shard.start == next && shard.count - rows / ranks <= 1));
        next += shard.count;
      }
      REQUIRE(next == rows);
    }
  }
}

TEST_CASE("rows that wrap or pass the end of their region are refused") {
  const auto plan = [](std::uint64_t offset, std::uint64_t rows) {
    return thrown_by([&] { plan_embedding({1, {1, 64}, offset, rows, 8, DType::float32}, ""); }).status;
  };
  CHECK(plan(0, 2) == Status::landed);
  CHECK(plan(1, 2) == Status::out_of_bounds);
  CHECK(plan(0, std::uint64_t{1} << 59U) == Status::out_of_bounds);
}

TEST_CASE_METHOD(Receiver, "slots go out in staging order, whichever sender answers first") {
  stage(1, 3);
  meet(3);
  CHECK(take_one<Ask>(actions).terms.empty());
  meet(2);
  CHECK(take_one<OpenWindow>(actions).extents.at(0).begin == 100);
  CHECK(arrive({2}) == Outcome());
  CHECK(intake.poll().landed == std::vector{0});
  meet(1);
  arrive({1});
  CHECK(settle().items.size() == 2);
  actions.clear();
  intake.release(std::vector<SlotId>{1}, now);
  CHECK(take_one<Ask>(actions).window == 3);
}

TEST_CASE_METHOD(Receiver, "a slot that a NIC could still write is held until it provably cannot") {
  stage(1, 1);
  meet(1, true);
  intake.fail(1, cancelled, now);
  CHECK(take_one<Stop>(actions).wants_drained);
  CHECK(settle().ended.at(0).outcome == cancelled);
  CHECK_FALSE(arrive({1}));
  intake.rooms().on(link + 1, Drained{1}, now);
  pass(1h);
  CHECK(take<Fence>(actions).size() == 1);
  CHECK(slots().held == 1);

  std::uint32_t held = 0;
  SECTION("drained") { intake.rooms().on(link, Drained{1}, now); }
  SECTION("fenced") { intake.rooms().on_link_closed(link, cancelled, true, now); }
  SECTION("the fence failed") {
    intake.rooms().on_link_closed(link, cancelled, false, now);
    held = 1;
  }
  CHECK(slots().held == held);
  CHECK(slots().free == 2 - held);
}

TEST_CASE_METHOD(Receiver, "a room lands only when every chunk has, in any order") {
  stage(1, 1);
  meet(1);
  CHECK(arrive({1, 2, true}, 20) == Outcome());
  CHECK(arrive({1, 0, false}, 20) == Outcome());
  CHECK(intake.poll().codes == std::vector{Poll::receiving});
  CHECK(arrive({1, 1, false}, 24) == Outcome());
  CHECK(intake.poll().codes == std::vector{Poll::complete});
}

TEST_CASE_METHOD(Receiver, "an enormous or repeated chunk, or a wrong total, fails both sides") {
  stage(1, 1);
  meet(1);
  std::optional<Outcome> answer;
  Status expected = Status::out_of_bounds;
  SECTION("enormous") { answer = arrive({1, ~0U, true}); }
  SECTION("repeated") {
    arrive({1, 0, false}, 32);
    answer = arrive({1, 0, false}, 32);
  }
  SECTION("short") {
    answer = arrive({1}, item_bytes - 1);
    expected = Status::mismatch;
  }
  CHECK(answer.value().status == expected);
  CHECK(settle().ended.at(0).outcome == answer);
  CHECK(slots().free == 2);
}

TEST_CASE_METHOD(Receiver, "another rank's failure ends the request here, but for what was handed out") {
  stage(1, 3);
  for (const WindowId window : {1, 2, 3}) meet(window);
  arrive({1});
  arrive({2});
  CHECK(intake.settle({{1}, {Poll::receiving}, {1}}, now).items.size() == 1);
  const Settled settled = intake.settle({{1}, {Poll::failed}, {2}}, now);
  CHECK(settled.items.empty());
  CHECK(mentions(settled.ended.at(0).outcome.reason, "another rank"));
  CHECK(take_one<Stop>(actions).window == 3);
  CHECK(intake.slots().awaiting_release() == std::vector<SlotId>{0});
  CHECK(slots().free == 1);
}

TEST_CASE_METHOD(Receiver, "a cancel between poll and settle does not split the ranks") {
  stage(1, 1);
  meet(1);
  arrive({1});
  const Poll agreed = intake.poll();
  intake.fail(1, cancelled, now);
  const Settled settled = intake.settle(agreed, now);
  CHECK(settled.items.size() == 1);
  CHECK(settled.ended.at(0).outcome == Outcome());
}

TEST_CASE_METHOD(Receiver, "an unreachable sender is looked for again, until the deadline") {
  stage(1, 1);
  actions.clear();
  intake.rooms().on_unreachable(1, {Status::peer_lost, "refused at host:1"}, now);
  CHECK(take_one<Locate>(actions).again);
  pass(deadlines.peer);
  CHECK(mentions(take_one<Abandon>(actions).outcome.reason, "refused at host:1"));
  CHECK(settle().ended.at(0).outcome.status == Status::timed_out);
}

TEST_CASE_METHOD(Receiver, "bytes that start late still get their time") {
  stage(1, 1);
  meet(1);
  pass(deadlines.peer - 1s);
  intake.rooms().on(link, Progress{1, {30'000}, Awaiting::bytes}, now);
  pass(30s);
  CHECK(intake.poll().codes == std::vector{Poll::receiving});
  pass(1s);
  CHECK(mentions(settle().ended.at(0).outcome.reason, "still moving"));
}

}  // namespace
}  // namespace kvferry::test
