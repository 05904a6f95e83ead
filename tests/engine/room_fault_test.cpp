// Deadlines here are minutes unless a test shortens one, so an outcome that comes at all came at once.
#include "engine/cluster.hpp"

namespace kvferry::test {
namespace {

constexpr std::uint64_t large_rows = 16384;

void use_large_items(Setup& setup) {
  setup.hidden = 1024;
  setup.slot_bytes = large_rows * setup.row_bytes();  // 64 MiB.
}

bool slot_0_is_untouched(Prefill& prefill) {
  return prefill.call([](PrefillState& state) { return untouched(state.slot(0)); });
}

// Leaves the sender paused with the room's bytes part-way, as far as the transport lets a test arrange that.
void pause_part_way(Cluster& cluster, RoomId room) {
  cluster.stage(room, large_rows);
  cluster.hand_off(room + 1);  // Its ask followed this room's.
  cluster.prefill().pause();
  cluster.encoder().begin_and_send(room, large_rows);
  CHECK_FALSE(cluster.encoder().has_concluded(room, 100ms));
  cluster.encoder().pause();
  cluster.prefill().resume();
}

TEST_CASE("a paused sender cannot write into a slot that was taken back", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::own_process);
  use_large_items(cluster.setup);
  cluster.setup.allocated = cluster.setup.transport == Transport::shm && GENERATE(false, true);
  cluster.start(true);
  Encoder& encoder = cluster.encoder();
  Prefill& prefill = cluster.prefill();
  cluster.hand_off(1);

  bool before_writing = false;
  SECTION("part-way") { pause_part_way(cluster, 10); }
  SECTION("before it has seen the grant") {
    before_writing = true;
    encoder.begin_and_send(10, large_rows);
    encoder.pause();
    cluster.stage(10, large_rows);
  }
  prefill.cancel(10);
  CHECK(ended_as(prefill.outcome(10), Status::cancelled));
  REQUIRE(cluster.all_slots_return());
  if (before_writing) CHECK(prefill.stats().fences == (cluster.setup.transport == Transport::verbs ? 1 : 0));
  prefill.call([](PrefillState& state) { wipe(state.slot(0)); });

  encoder.resume();
  const Outcome outcome = encoder.outcome(10);
  if (before_writing) CHECK_FALSE(outcome.landed());
  // A request that nobody sends keeps slot 0, while a large item follows the late bytes on their lane.
  cluster.stage(20, 1);
  cluster.hand_off(21, 256);
  CHECK(slot_0_is_untouched(prefill));
}

TEST_CASE("the other rooms of a fenced link end with their own reason", "[verbs]") {
  Cluster cluster(Transport::verbs, Where::own_process);
  cluster.setup.deadlines.fence = 2s;
  cluster.start(true);
  cluster.hand_off(1);
  cluster.encoder().pause();
  cluster.stage(2, 3);
  cluster.stage(3, 3);
  const SlotCounts counts = cluster.prefill().call([](PrefillState& state) {
    state.receiver->cancel(2);
    return state.receiver->slots();
  });
  CHECK(counts.held == 1);
  CHECK(ended_as(cluster.prefill().outcome(3), Status::peer_lost, {"another room"}));
  CHECK(cluster.all_slots_return());
  cluster.encoder().resume();
  cluster.hand_off(4);
}

TEST_CASE("a cancel that the sender acknowledges needs no fence", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::own_process);
  use_large_items(cluster.setup);
  cluster.setup.deadlines.fence = patience;
  cluster.start(true);
  cluster.hand_off(1);
  pause_part_way(cluster, 10);
  cluster.prefill().cancel(10);
  cluster.encoder().resume();
  CHECK(ended_as(cluster.prefill().outcome(10), Status::cancelled));
  REQUIRE(cluster.all_slots_return());
  cluster.prefill().call([](PrefillState& state) { wipe(state.slot(0)); });
  cluster.encoder().outcome(10);
  cluster.hand_off(20, 256);
  CHECK(cluster.prefill().pool_is_untouched());
  CHECK(cluster.prefill().stats().fences == 0);
}

TEST_CASE("the rows are in place the moment either side hears of success", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::own_process);
  cluster.setup.hidden = 16;  // Rows of 64 bytes.
  cluster.setup.slot_bytes = 2560 << 10;
  cluster.setup.allocated = cluster.setup.transport == Transport::shm && GENERATE(false, true);
  cluster.start(true);
  Prefill& prefill = cluster.prefill();
  for (RoomId room = 0; room < 400; ++room) {
    const std::uint64_t rows = room % 4 < 2 ? cluster.setup.slot_bytes / 64 : 1;
    cluster.stage(room, rows);
    cluster.encoder().begin_and_send(room, rows);
    REQUIRE((room % 2 == 0 ? cluster.encoder().outcome(room) : prefill.outcome(room)) == Outcome());
    REQUIRE(prefill.has_rows_of({.room = room, .slot = 0, .row_count = rows}));
    REQUIRE((room % 2 == 0 ? prefill.outcome(room) : cluster.encoder().outcome(room)) == Outcome());
    prefill.release(0);
  }
}

TEST_CASE("a paused receiver gives its sender no success, and a source taken back never lands",
          "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::own_process);
  use_large_items(cluster.setup);
  cluster.setup.allocated = cluster.setup.transport == Transport::shm && GENERATE(false, true);
  cluster.start(true);
  const std::uint64_t rows = GENERATE(std::uint64_t{1}, large_rows);
  cluster.hand_off(1);
  cluster.stage(2, rows);
  cluster.hand_off(3);
  cluster.prefill().pause();
  cluster.encoder().begin_and_send(2, rows);
  CHECK_FALSE(cluster.encoder().has_concluded(2, 200ms));

  cluster.encoder().fail(2, "out of memory");
  CHECK(cluster.encoder().outcome(2) == Outcome{Status::failed, "out of memory"});
  cluster.prefill().resume();
  // Bytes that had all left before the sender gave up may still land, but only whole.
  if (const Outcome outcome = cluster.prefill().outcome(2); outcome.landed()) {
    CHECK((rows == 1 || cluster.setup.transport == Transport::verbs));
    CHECK(cluster.prefill().has_rows_of(cluster.prefill().items().back()));
  } else {
    CHECK(ended_as(outcome, Status::failed, {"out of memory"}));
    CHECK(cluster.all_slots_return());
  }
}

TEST_CASE("a mismatch moves no byte, and both sides name the field and both values", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::this_process);
  cluster.setup.dtype = DType::float16;
  cluster.setup.model = "vit@1";
  Setup theirs = cluster.setup;
  std::uint64_t rows = 4;
  const char* expected = "";
  SECTION("hidden") {
    theirs.hidden = 4;
    expected = "hidden differs: the sender has 4 and the receiver 8";
  }
  SECTION("dtype") {
    theirs.dtype = DType::bfloat16;
    expected = "dtype differs: the sender has bfloat16 and the receiver float16";
  }
  SECTION("model") {
    theirs.model = "vit@2";
    expected = "model differs: the sender has 'vit@2' and the receiver 'vit@1'";
  }
  SECTION("rows") {
    rows = 5;
    expected = "rows differs: the sender has 5 and the receiver 4";
  }
  SECTION("deepstack") {
    theirs.levels = 2;
    expected = "deepstack_levels differs: the sender has 2 and the receiver 0";
  }
  cluster.server.start(true);
  cluster.encoder().start(theirs, cluster.server);
  cluster.start_prefills();
  cluster.stage(1, 4);
  cluster.encoder().begin_and_send(1, rows);
  CHECK(ended_as(cluster.encoder().outcome(1), Status::mismatch, {expected}));
  CHECK(ended_as(cluster.prefill().outcome(1), Status::mismatch, {expected}));
  CHECK(cluster.prefill().pool_is_untouched());
}

TEST_CASE("prefill ranks that do not divide among the encode ranks fail the room", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::this_process, 2, 1);
  cluster.start(EACH_SERVER_KIND());
  for (Encoder& encoder : cluster.encoders) encoder.begin_and_send(1, 4);
  cluster.stage(1, 4);
  CHECK(ended_as(cluster.prefill().outcome(1), Status::mismatch, {"tp_size"}));
  for (Encoder& encoder : cluster.encoders)
    CHECK(ended_as(encoder.outcome(1), Status::mismatch, {"tp_size"}));
}

TEST_CASE("a second sender or receiver of a live room fails alone", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::own_process, 2, 2);
  cluster.server.start(false);
  for (Encoder& encoder : cluster.encoders) encoder.start(cluster.setup, cluster.server);
  for (Prefill* rank : cluster.ranks) rank->start(cluster.setup);
  Prefill& intruder = *cluster.ranks.back();
  cluster.ranks.pop_back();
  REQUIRE(cluster.encoder().begin(1));
  cluster.stage(1, 5);
  REQUIRE(eventually([&] { return cluster.encoder().has_links(); }));
  cluster.encoder().begin_and_send(2, 5);
  cluster.stage(2, 5);
  cluster.finish(2);  // Its ask followed room 1's.

  cluster.encoders[1].begin_and_send(1, 5);
  CHECK(ended_as(cluster.encoders[1].outcome(1), Status::duplicate));
  cluster.stage(intruder, 1, 5);
  CHECK(ended_as(intruder.outcome(1), Status::duplicate, {"room 1"}));
  cluster.encoder().send(1, 5);
  cluster.finish(1);
  CHECK(cluster.encoder().outcome(1) == Outcome());
  cluster.stage(intruder, 2, 5);
  CHECK(ended_as(intruder.outcome(2), Status::duplicate, {"room 2"}));
  CHECK(intruder.pool_is_untouched());
}

TEST_CASE("a side that comes after the other gave up gets that outcome", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::this_process);
  cluster.server.start(EACH_SERVER_KIND());
  Setup hasty = cluster.setup;
  hasty.deadlines.peer = 200ms;
  Encoder& encoder = cluster.encoder();
  Prefill& prefill = cluster.prefill();

  SECTION("the receiver cancelled or timed out") {
    const bool cancels = GENERATE(true, false);
    const bool sender_is_up = GENERATE(true, false);
    if (sender_is_up) encoder.start(cluster.setup, cluster.server);
    prefill.start(cancels ? cluster.setup : hasty);
    cluster.stage(1, 5);
    if (cancels) prefill.cancel(1);
    const Status status = cancels ? Status::cancelled : Status::timed_out;
    CHECK(ended_as(prefill.outcome(1), status));
    CHECK(cluster.all_slots_return());
    if (!sender_is_up) encoder.start(cluster.setup, cluster.server);
    encoder.begin_and_send(1, 5);
    CHECK(ended_as(encoder.outcome(1), status));
    CHECK_FALSE(encoder.begin(1));
  }
  SECTION("the sender timed out") {
    encoder.start(hasty, cluster.server);
    encoder.begin_and_send(1, 5);
    CHECK(ended_as(encoder.outcome(1), Status::timed_out, {"room 1", "no receiver came"}));
    prefill.start(cluster.setup);
    cluster.stage(1, 5);
    CHECK(ended_as(prefill.outcome(1), Status::timed_out, {"room 1", "no receiver came"}));
  }
  CHECK(prefill.pool_is_untouched());
}

TEST_CASE("a receiver whose sender never comes names the room and what it waited for", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::this_process);
  cluster.setup.deadlines.peer = 1500ms;
  const bool embedded = EACH_SERVER_KIND();
  cluster.start(embedded);
  cluster.stage(1, 5);
  CHECK(ended_as(cluster.prefill().outcome(1), Status::timed_out,
                 {"room 1", embedded ? "the sender never began it" : "no sender claimed it"}));
  CHECK(cluster.all_slots_return());
}

TEST_CASE("waiting for space has its own deadline, which the sender hears of", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::this_process);
  cluster.setup.slots = 1;
  cluster.setup.deadlines.space = 300ms;
  cluster.start(true);
  cluster.stage(1, 5);
  cluster.encoder().begin_and_send(1, 5);
  cluster.finish(1);
  cluster.stage(2, 5);
  cluster.encoder().begin_and_send(2, 5);
  CHECK(ended_as(cluster.prefill().outcome(2), Status::timed_out, {"room 2", "no space"}));
  CHECK(ended_as(cluster.encoder().outcome(2), Status::timed_out, {"room 2", "no space"}));
}

TEST_CASE("a sender that dies, falls silent or closes ends its rooms", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::own_process);
  cluster.setup.deadlines.silence = 3s;
  cluster.start(true);
  cluster.hand_off(1);
  REQUIRE(cluster.encoder().begin(2));
  cluster.stage(2, 5);
  cluster.hand_off(3);
  Status expected = Status::peer_lost;
  SECTION("dies") { cluster.encoder().kill(); }
  SECTION("falls silent") { cluster.encoder().pause(); }
  SECTION("closes") {
    cluster.encoder().call([](EncoderState& state) { state.engine.reset(); });
    CHECK(ended_as(cluster.encoder().outcome(2), Status::cancelled, {"closed"}));
    expected = Status::cancelled;
  }
  CHECK(ended_as(cluster.prefill().outcome(2), expected));
  CHECK(cluster.all_slots_return());
}

TEST_CASE("a restarted encode node serves the first new room", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::own_process, 2, 1);
  cluster.server.start(EACH_SERVER_KIND());
  cluster.encoder().start(cluster.setup, cluster.server);
  cluster.start_prefills();
  cluster.stage(1, 5);
  cluster.encoder().begin_and_send(1, 5);
  cluster.finish(1);
  cluster.encoders.pop_front();
  REQUIRE(eventually([&] {
    return cluster.prefill().call([](PrefillState& state) { return state.engine->links().empty(); });
  }));
  cluster.encoder().start(cluster.setup, cluster.server);
  cluster.hand_off(2);
}

TEST_CASE("a receiver with another secret cannot join a room or end it", "[transports]") {
  Cluster cluster(EACH_TRANSPORT(), Where::this_process, 1, 2);
  Setup stranger = cluster.setup;
  stranger.secret = "a guess";
  Prefill& intruder = *cluster.ranks.back();
  cluster.ranks.pop_back();
  cluster.start(EACH_SERVER_KIND());
  intruder.start(stranger);

  cluster.encoder().begin_and_send(1, 5);
  cluster.stage(intruder, 1, 5);
  CHECK(ended_as(intruder.outcome(1), Status::unauthorized, {"KVFERRY_SECRET"}));
  CHECK(intruder.pool_is_untouched());
  intruder.call([](PrefillState& state) { state.receiver.reset(); });  // Delivers what it had for the server.
  cluster.stage(1, 5);
  cluster.finish(1);
}

}  // namespace
}  // namespace kvferry::test
