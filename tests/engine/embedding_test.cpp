#include <poll.h>

#include "engine/cluster.hpp"

namespace kvferry::test {
namespace {

std::vector<Shard> shards_of(const std::vector<LandedItem>& items) {
  std::vector<Shard> shards;
  shards.reserve(items.size());
  for (const LandedItem& item : items) shards.push_back({item.row_start, item.row_count});
  return shards;
}

bool readable(int descriptor, std::chrono::milliseconds within) {
  pollfd watched{descriptor, POLLIN, 0};
  return ::poll(&watched, 1, static_cast<int>(within.count())) == 1;
}

TEST_CASE("five rows land at the start of slot 0, whichever side comes first", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), EACH_PLACE());
  const bool receiver_first = GENERATE(true, false);
  cluster.start(EACH_SERVER_KIND());
  Encoder& encoder = cluster.encoder();
  Prefill& prefill = cluster.prefill();

  if (receiver_first) {
    cluster.stage(7, 5);
    CHECK(prefill.poll().codes == std::vector{Poll::receiving});
  }
  REQUIRE(encoder.begin(7));
  CHECK_FALSE(encoder.begin(7));
  encoder.send(7, 5);
  if (!receiver_first) {
    CHECK_FALSE(encoder.has_concluded(7, 10ms));
    cluster.stage(7, 5);
  }

  const LandedItem item = cluster.finish(7).front();
  CHECK(encoder.outcome(7) == Outcome());
  CHECK_FALSE(encoder.begin(7));
  CHECK(item.slot == 0U);
  CHECK(std::tuple(item.index, item.row_start, item.row_count, item.rows, item.sharded) ==
        std::tuple(0U, 0U, 5U, 5U, false));
  CHECK(prefill.call([](PrefillState& state) { return untouched(state.slot(1)); }));

  CHECK(prefill.awaiting_release() == std::vector<SlotId>{0});
  cluster.hand_off(8);
  CHECK(prefill.items().back().slot == 1U);
  CHECK(prefill.has_rows_of(item));
  prefill.release(0);
  CHECK(prefill.awaiting_release().empty());
  CHECK(prefill.slots().free == 2);
}

TEST_CASE("each of two ranks gets its own rows, packed at its slot's start", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), EACH_PLACE(), 1, 2);
  std::uint64_t rows = 7;
  std::vector<Shard> expected = {{0, 4}, {4, 3}};
  SECTION("seven rows") {}
  SECTION("with deepstack") { cluster.setup.levels = 3; }
  SECTION("more ranks than rows") {
    rows = 1;
    expected = {{0, 1}, {1, 0}};
  }
  SECTION("sharding off") {
    cluster.setup.shard = false;
    expected = {{0, 7}, {0, 7}};
  }
  cluster.start(true);
  cluster.encoder().begin_and_send(1, rows);
  cluster.stage(1, rows);

  const std::vector<LandedItem> items = cluster.finish(1);
  CHECK(cluster.encoder().outcome(1) == Outcome());
  CHECK(shards_of(items) == expected);
  CHECK(items[1].sharded == cluster.setup.shard);
  CHECK(cluster.ranks[1]->pool_is_untouched() == (rows == 1));
}

TEST_CASE("two encode ranks serve four prefill ranks", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), EACH_PLACE(), 2, 4);
  cluster.start(EACH_SERVER_KIND());
  cluster.stage(1, 10);
  for (Encoder& encoder : cluster.encoders) encoder.begin_and_send(1, 10);

  CHECK(shards_of(cluster.finish(1)) == std::vector<Shard>{{0, 3}, {3, 3}, {6, 2}, {8, 2}});
  const auto rows_written = [](EncoderState& state) {
    return state.engine->stats().bytes_written / state.setup.row_bytes();
  };
  for (Encoder& encoder : cluster.encoders) CHECK(encoder.outcome(1) == Outcome());
  CHECK(cluster.encoders[0].call(rows_written) == 6);
  CHECK(cluster.encoders[1].call(rows_written) == 4);
}

TEST_CASE("a room comes from the DP group that its number names", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), EACH_PLACE(), 2, 2);
  cluster.server.start(EACH_SERVER_KIND());
  cluster.start_prefills();
  cluster.setup.dp_size = 2;
  for (Encoder& encoder : cluster.encoders) {
    encoder.start(cluster.setup, cluster.server);
    ++cluster.setup.dp_rank;
  }
  for (const RoomId room : {10, 11}) {
    CHECK(ended_as(thrown_by([&] { cluster.encoders[1 - room % 2].begin(room); }), Status::invalid_argument,
                   {"DP group"}));
    cluster.encoders[room % 2].begin_and_send(room, 7);
    cluster.stage(room, 7);
    cluster.finish(room);
    CHECK(cluster.encoders[room % 2].outcome(room) == Outcome());
  }
}

TEST_CASE("a sender's reason reaches the rank that asked, and one that asks later", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), EACH_PLACE(), 1, 2);
  cluster.start(EACH_SERVER_KIND());
  REQUIRE(cluster.encoder().begin(2));
  cluster.stage(*cluster.ranks[0], 2, 7);
  REQUIRE(eventually([&] { return cluster.encoder().has_links(); }));
  cluster.encoder().fail(2, "the image is corrupt");

  const Outcome expected{Status::failed, "the image is corrupt"};
  CHECK(cluster.encoder().outcome(2) == expected);
  CHECK(cluster.ranks[0]->outcome(2) == expected);
  cluster.stage(*cluster.ranks[1], 2, 7);
  CHECK(cluster.ranks[1]->outcome(2) == expected);
  CHECK(cluster.all_slots_return());
  cluster.hand_off(3);
}

TEST_CASE("when a rank never asks, the others are told which", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), EACH_PLACE(), 1, 2);
  const bool sender_gives_up = GENERATE(true, false);
  Setup hasty = cluster.setup;
  hasty.deadlines.peer = 1500ms;
  cluster.server.start(true);
  cluster.encoder().start(sender_gives_up ? hasty : cluster.setup, cluster.server);
  cluster.ranks[0]->start((sender_gives_up ? cluster.setup : hasty).rank(0, 2));

  const auto start = std::chrono::steady_clock::now();
  cluster.stage(*cluster.ranks[0], 1, 7);
  cluster.encoder().begin_and_send(1, 7);
  CHECK(ended_as(cluster.ranks[0]->outcome(1), Status::timed_out, {"room 1", "rank 1 never came"}));
  CHECK(std::chrono::steady_clock::now() - start >= hasty.deadlines.peer);
  CHECK(ended_as(cluster.encoder().outcome(1), Status::timed_out, {"room 1", "rank 1 never came"}));
  CHECK(cluster.ranks[0]->pool_is_untouched());
  CHECK(eventually([&] { return cluster.ranks[0]->slots().free == 2; }));
}

TEST_CASE("one request takes items from two encode nodes", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::own_process, 2, 2);
  const bool own_servers = GENERATE(true, false);
  cluster.server.start(own_servers);
  cluster.other_server.start(true);
  const Server& second = own_servers ? cluster.other_server : cluster.server;
  cluster.start_prefills();
  cluster.setup.node = own_servers ? "" : "a";
  cluster.encoders[0].start(cluster.setup, cluster.server);
  cluster.setup.node = own_servers ? "" : "b";
  cluster.encoders[1].start(cluster.setup, second);

  for (Prefill* rank : cluster.ranks) rank->stage(1, {{20, 5, cluster.server.url}, {21, 9, second.url}});
  cluster.encoders[1].begin_and_send(21, 9);
  CHECK(cluster.encoders[1].outcome(21) == Outcome());
  CHECK(cluster.prefill().poll().landed == std::vector{0});
  cluster.encoders[0].begin_and_send(20, 5);

  CHECK(outcomes(cluster.ranks, 1) == std::vector<Outcome>(2));
  for (Prefill* rank : cluster.ranks) {
    const std::vector<LandedItem> items = rank->items();
    REQUIRE(items.size() == 2);
    CHECK((items[0].room == 20 && rank->has_rows_of(items[0])));
    CHECK((items[1].room == 21 && rank->has_rows_of(items[1])));
  }
}

TEST_CASE("seventeen items pass through one slot, in the same order on every rank", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::own_process, 1, 2);
  cluster.setup.slots = 1;
  cluster.start(EACH_SERVER_KIND());
  std::vector<Wanted> wanted;
  for (RoomId room = 100; room < 117; ++room) wanted.push_back({room, 1 + room % 7, cluster.server.url});
  for (Prefill* rank : cluster.ranks) rank->stage(1, wanted);
  for (std::size_t i = wanted.size(); i-- > 0;)
    cluster.encoder().begin_and_send(wanted[i].room, wanted[i].rows);

  for (std::uint32_t index = 0; index < wanted.size(); ++index) {
    REQUIRE(eventually([&] {
      settle_together(cluster.ranks);
      return cluster.prefill().items().size() > index;
    }));
    for (Prefill* rank : cluster.ranks) {
      REQUIRE(rank->items().size() == index + 1);
      const LandedItem item = rank->items().back();
      CHECK(item.index == index);
      CHECK(rank->ended(1).has_value() == (index == 16));
      if (!item.slot) continue;
      CHECK(rank->has_rows_of(item));
      rank->release(*item.slot);
    }
  }
  for (const Wanted& item : wanted) CHECK(cluster.encoder().outcome(item.room) == Outcome());
}

TEST_CASE("an item larger than a slot fails at once, and names both sizes", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::this_process);
  cluster.start(EACH_SERVER_KIND());
  cluster.encoder().begin_and_send(1, 33);
  cluster.stage(1, 33);
  CHECK(cluster.prefill().poll().codes == std::vector{Poll::failed});
  CHECK(ended_as(cluster.prefill().outcome(1), Status::too_large, {"1056 bytes", "1024 bytes"}));
  CHECK(ended_as(cluster.encoder().outcome(1), Status::too_large, {"1056 bytes", "1024 bytes"}));
  cluster.hand_off(2, 32);
}

TEST_CASE("a large item lands, from and into either kind of memory", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::own_process, 1, 2);
  cluster.setup.allocated = GENERATE(true, false);
  cluster.setup.hidden = 3584;
  cluster.setup.dtype = DType::bfloat16;
  cluster.setup.slot_bytes = 10 << 20;
  cluster.start(true);
  cluster.hand_off(1, 2691);
}

TEST_CASE("each side's descriptor is readable exactly while there is news", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::this_process);
  cluster.start(true);
  const int sending = cluster.encoder().call([](EncoderState& state) { return state.sender->descriptor(); });
  const int receiving =
      cluster.prefill().call([](PrefillState& state) { return state.receiver->descriptor(); });
  cluster.stage(1, 3);
  REQUIRE(cluster.encoder().begin(1));
  CHECK_FALSE((readable(sending, 0ms) || readable(receiving, 0ms)));
  cluster.encoder().send(1, 3);
  CHECK((readable(sending, patience) && readable(receiving, patience)));
  cluster.finish(1);
  CHECK(cluster.encoder().outcome(1) == Outcome());
  CHECK_FALSE((readable(sending, 0ms) || readable(receiving, 0ms)));
}

TEST_CASE("misuse is refused, and loses nothing") {
  Cluster cluster(Transport::shm, Where::this_process);
  cluster.start(true);
  Prefill& prefill = cluster.prefill();
  const auto refused = [](auto action, const char* word) {
    return ended_as(thrown_by(action), Status::invalid_argument, {word});
  };
  cluster.stage(1, 3);
  CHECK(refused([&] { cluster.stage(1, 3); }, "already staged"));
  CHECK(refused([&] { prefill.stage(2, {{2, 3, cluster.server.url}, {3, 3, "ftp://host:1"}}); }, "ftp"));
  CHECK(refused([&] { prefill.settle({{1}, {Poll::complete}, {1}}); }, "MIN"));
  CHECK(refused([&] { prefill.release(0); }, "not handed out"));
  CHECK(refused([&] { cluster.encoder().send(1, 3); }, "not been begun"));
  cluster.encoder().call([&](EncoderState& state) {
    CHECK(refused([&] { EmbeddingSender(*state.engine, {.bootstrap = cluster.server.url}); },
                  "already has a sender"));
  });
  cluster.encoder().begin_and_send(1, 3);
  cluster.finish(1);
}

}  // namespace
}  // namespace kvferry::test
