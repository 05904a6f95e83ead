// Posting, marks, stopping and the fence, on the fake library.
#include "transport/verbs/lane.hpp"

#include <algorithm>
#include <set>

#include "common/catch.hpp"
#include "kvferry/detail/wire.hpp"
#include "rig.hpp"
#include "transport/verbs/marks.hpp"

namespace kvferry::test {
namespace {

using Order = std::vector<std::string>;

struct Lanes {
  explicit Lanes(const RigConfig& config = {}, const std::vector<FakeNic>& nics = {FakeNic{}})
      : fake(nics), rig(&fake, config) {
    requests.clear();
    fake.record().doorbells = 0;
  }

  [[nodiscard]] Heard near() const { return rig.near.host->heard(); }
  [[nodiscard]] Heard far() const { return rig.far.host->heard(); }
  [[nodiscard]] std::size_t count(ibv_wr_opcode opcode) const {
    return std::ranges::count(requests, opcode, &FakeRequest::opcode);
  }
  void tick(int times = 1) {
    for (int i = 0; i < times; ++i) rig.near.fabric->tick();
    rig.settle();
  }

  FakeVerbs fake;
  std::vector<FakeRequest>& requests = fake.record().requests;
  Rig rig;
};

TEST_CASE("mixed traffic lands under a running reactor") {
  const int queue_pairs = GENERATE(1, 2, 16);
  const FakeVerbs fake;
  Rig rig(&fake, {.near = {.queue_pairs = queue_pairs}, .far = {.queue_pairs = 16}});
  rig.run_reactor();
  check_mixed_traffic(rig, 200);
}

TEST_CASE_METHOD(Lanes, "submit() itself posts a small write and its mark, with one doorbell") {
  rig.write({{3, 5, 100}}, {.window = 4});
  CHECK(rig.same({{3, 5, 100}}));
  CHECK(requests.size() == 2);
  CHECK(fake.record().doorbells == 1);
  CHECK(near().order.empty());
  rig.settle();
  CHECK(near().order == Order{"let go"});
  CHECK(far().order == Order{"arrival"});
}

TEST_CASE_METHOD(Lanes, "pieces go in chains, and only a chain's last is signalled") {
  const auto pieces = scattered(3100, 256);
  rig.write(pieces);
  rig.settle();
  CHECK(rig.same(pieces));
  CHECK(near().order == Order{"ended", "let go"});
  CHECK(near().ended.at(1).landed());
  CHECK(far().order.empty());
  CHECK(requests.size() == 3100);
  CHECK(fake.record().doorbells == 100);
  CHECK(std::ranges::count(requests, true, &FakeRequest::signalled) == 100);
  CHECK(rig.near.counters.work_requests.value() == 3100);
  CHECK(rig.near.counters.doorbells.value() == 100);
  CHECK(rig.near.counters.completions.value() == 100);
}

TEST_CASE_METHOD(Lanes, "neighbours become one request") {
  rig.read({{0, 64, 10}, {10, 74, 20}, {30, 94, 5}});
  rig.settle();
  CHECK(rig.same({{0, 64, 35}}));
  CHECK(count(IBV_WR_RDMA_READ) == 1);
  CHECK(near().ended.at(1).landed());
}

TEST_CASE("a large run is striped evenly, within both ports' message size") {
  Lanes lanes({.near = {.devices = {"a"}, .queue_pairs = 4}, .far = {.devices = {"b"}, .queue_pairs = 4}},
              {{.name = "a"}, {.name = "b", .max_message = 64 * kib}});
  lanes.rig.write({{0, 0, 4 * mib}});
  lanes.rig.settle();
  CHECK(lanes.rig.same({{0, 0, 4 * mib}}));
  std::map<std::uint32_t, std::size_t> shares;
  for (const FakeRequest& request : lanes.requests) shares[request.queue_pair] += request.bytes;
  CHECK(shares.size() == 4);
  for (const auto& [queue_pair, bytes] : shares) CHECK(bytes == mib);
}

TEST_CASE_METHOD(Lanes, "a small write overtakes a large one") {
  fake.hold();
  rig.write(scattered(10'000, 64));
  rig.write({{3 * mib, 3 * mib, 7}});
  fake.release();
  rig.settle();
  CHECK(near().let_go == std::vector<TransferId>{2, 1});
  CHECK(std::ranges::find(requests, 7U, &FakeRequest::bytes) - requests.begin() < 400);
}

TEST_CASE_METHOD(Lanes, "a write arrives once, when the marks of all its queue pairs are in") {
  fake.hold();
  const Mark mark{9, 3, false, std::string(Mark::max_note_bytes, 'x')};
  const auto transfer = rig.write({{0, 0, 2 * mib}}, mark);
  REQUIRE(count(IBV_WR_SEND) == 2);
  fake.run(requests.front().queue_pair);
  rig.settle();
  CHECK(far().arrivals.empty());
  CHECK_FALSE(transfer.expired());

  fake.release();
  rig.settle();
  const auto arrivals = far().arrivals;
  REQUIRE(arrivals.size() == 1);
  CHECK(arrivals[0].transfer == 1);
  CHECK(arrivals[0].bytes == 2 * mib);
  CHECK((Mark::members(arrivals[0].mark) == Mark::members(mark)));
  CHECK(near().order == Order{"let go"});
}

TEST_CASE_METHOD(Lanes, "marks wait for a target that is not being driven") {
  for (std::uint32_t chunk = 0; chunk < 500; ++chunk) rig.write({{0, 0, 8}}, {.window = 1, .chunk = chunk});
  while (rig.near.lane->drive(false) != Step::idle) {
  }
  CHECK(near().let_go.size() < 500);
  rig.settle();
  std::set<std::uint32_t> chunks;
  for (const Arrival& arrival : far().arrivals) chunks.insert(arrival.mark.chunk);
  CHECK(chunks.size() == 500);
  CHECK(near().let_go.size() == 500);
}

TEST_CASE("a mark that comes while its target still probes is kept") {
  Lanes lanes({.started = false});
  Rig& rig = lanes.rig;
  rig.start(rig.near);
  rig.write({{0, 0, 8}}, {.note = "early"});
  rig.start(rig.far);
  rig.settle();
  CHECK(lanes.far().arrivals.at(0).mark.note == "early");
}

TEST_CASE("malformed marks are refused") {
  using verbs::MarkHeader;
  const MarkHeader half{.transfer = 1, .window = 2, .bytes = 5, .total = 10};
  const auto but = [&](auto MarkHeader::* member, auto value) {
    MarkHeader header = half;
    header.*member = value;
    return wire::encode(header);
  };
  verbs::MarkCollector marks;
  const auto status_of = [&](const wire::Bytes& message) {
    return thrown_by([&] { marks.add(message); }).status;
  };
  REQUIRE_FALSE(marks.add(wire::encode(half)).has_value());
  for (const wire::Bytes& message :
       {wire::Bytes(3), wire::encode(half, 'x'), but(&MarkHeader::note_bytes, 1), but(&MarkHeader::bytes, 0),
        but(&MarkHeader::bytes, 6), but(&MarkHeader::bytes, 11), but(&MarkHeader::total, 11),
        but(&MarkHeader::window, 3), but(&MarkHeader::chunk, 1), but(&MarkHeader::last, 2)}) {
    CHECK(status_of(message) == Status::mismatch);
  }
  for (TransferId id = 2; id <= verbs::MarkCollector::max_partial; ++id)
    marks.add(but(&MarkHeader::transfer, id));
  CHECK(status_of(but(&MarkHeader::transfer, 0)) == Status::mismatch);
  CHECK(marks.add(wire::encode(half)).value().bytes == 10);
}

TEST_CASE_METHOD(Lanes, "a revoked write is drained, sends no mark, and leaves the lane working") {
  fake.hold();
  const auto transfer = rig.write(scattered(5000, 64), {.window = 1});
  const auto queued = rig.write(scattered(5, 64), {.window = 2});
  const std::size_t posted = requests.size();
  transfer.lock()->local().revoke();
  queued.lock()->local().revoke();
  rig.settle();
  CHECK(queued.expired());
  CHECK_FALSE(transfer.expired());

  fake.release();
  rig.settle();
  CHECK(requests.size() == posted);
  CHECK(count(IBV_WR_SEND) == 0);
  CHECK(near().order == Order{"ended", "let go", "ended", "let go"});
  CHECK(near().ended.at(1) == Access::revoked_outcome());
  CHECK(near().ended.at(2) == Access::revoked_outcome());

  rig.write(scattered(5000, 64), {.window = 3});
  rig.settle();
  CHECK(far().order == Order{"arrival"});
}

TEST_CASE_METHOD(Lanes, "a post that fails part-way is reported first, and held until it has flushed") {
  fake.hold();
  fake.faults().posts_before_refusal = GENERATE(0, 10, 40, 100, 101);  // The last two are its marks.
  const auto transfer = rig.write(scattered(100, 64), {.window = 1});
  rig.settle();
  CHECK(near().order == Order{"failure"});
  CHECK(mentions(near().failures.at(0).reason, "cannot post work on nic0:1"));
  CHECK(rig.write({{0, 0, 1}}).expired());
  CHECK_FALSE(transfer.expired());

  fake.release();
  rig.settle();
  CHECK(transfer.expired());
  CHECK(near().closed.empty());
  rig.near.lane->close();
  rig.settle();
  CHECK(near().closed == std::vector{true});
  CHECK(near().ended.empty());
  CHECK(far().arrivals.empty());
}

TEST_CASE_METHOD(Lanes, "a dead key is out of bounds") {
  rig.far.registry.remove(rig.far.region.id);
  rig.write(scattered(1000, 64));
  rig.settle();
  CHECK(near().order == Order{"failure", "let go"});
  CHECK(near().failures.at(0).status == Status::out_of_bounds);
}

TEST_CASE_METHOD(Lanes, "nothing lands after the target's fence") {
  const std::vector<std::byte> before = rig.far.memory;
  rig.far.lane->close();
  rig.far.lane->close();
  rig.settle();
  CHECK(far().order == Order{"closed"});
  CHECK(far().closed == std::vector{true});

  rig.write(scattered(1000, 64), {.window = 1});
  rig.settle();
  CHECK((rig.far.memory == before));
  CHECK(near().order == Order{"failure", "let go"});
  CHECK(near().failures.at(0).status == Status::peer_lost);
  CHECK(mentions(near().failures.at(0).reason, "nic0:1"));
}

TEST_CASE_METHOD(Lanes, "closing with every entry taken waits for the flush") {
  fake.hold();
  rig.write(scattered(5000, 64));
  rig.settle();
  rig.near.lane->close();
  tick(verbs::max_drain_ticks / 2);
  CHECK(near().order.empty());
  fake.release();
  rig.settle();
  CHECK(near().order == Order{"let go", "closed"});
  CHECK(near().closed == std::vector{true});
  CHECK(rig.near.host.use_count() == 1);
}

TEST_CASE_METHOD(Lanes, "a fence that fails says so") {
  fake.hold();
  rig.write(scattered(10, 64));
  fake.faults().*GENERATE(&FakeFaults::refuse_error_state, &FakeFaults::never_flush) = true;
  rig.near.lane->close();
  rig.settle();
  if (fake.faults().never_flush) {
    tick(verbs::max_drain_ticks - 1);
    CHECK(near().order.empty());
    tick();
  }
  CHECK(near().closed == std::vector{false});
  CHECK(near().order == Order{"let go", "closed"});  // Its queue pairs are destroyed, so nothing reads it.
  fake.release();
  CHECK_FALSE(rig.same({scattered(10, 64).front()}));
}

TEST_CASE_METHOD(Lanes, "a queue pair that cannot be stopped or destroyed keeps its transfers") {
  fake.hold();
  const auto posted = rig.write(scattered(5000, 64));
  const auto queued = rig.write(scattered(5, 64));
  fake.faults().refuse_error_state = fake.faults().refuse_destroy = true;
  rig.near.lane->close();
  rig.settle();
  CHECK(near().closed == std::vector{false});
  rig.near.lane.reset();
  CHECK(queued.expired());
  CHECK_FALSE(posted.expired());
}

TEST_CASE_METHOD(Lanes, "a queue's fault fails only its own lane") {
  const auto neighbour = rig.near.fabric->make_lane(0);
  const auto host = std::make_shared<Host>();
  neighbour->connect(neighbour->address());
  neighbour->start(rig.reactor, host);
  rig.write({{0, 0, 1}});
  rig.settle();
  fake.raise_on_queue_pair(requests.front().queue_pair, GENERATE(IBV_EVENT_QP_FATAL, IBV_EVENT_CQ_ERR));
  tick();
  neighbour->drive(false);
  CHECK(near().failures.size() == 1);
  CHECK(host->heard().order.empty());
}

TEST_CASE_METHOD(Lanes, "a device's or port's fault fails the lanes on it") {
  fake.raise(0, IBV_EVENT_PORT_ACTIVE);
  fake.raise(0, IBV_EVENT_GID_CHANGE);
  tick();
  CHECK(near().order.empty());

  const ibv_event_type type =
      GENERATE(IBV_EVENT_DEVICE_FATAL, IBV_EVENT_PORT_ERR, IBV_EVENT_LID_CHANGE, IBV_EVENT_GID_CHANGE);
  if (type == IBV_EVENT_GID_CHANGE) fake.nic(0).gids[1].address = "::ffff:10.0.0.9";
  fake.raise(0, type);
  tick();
  REQUIRE(near().order == Order{"failure"});
  CHECK(mentions(near().failures[0].reason, "nic0:1"));
}

TEST_CASE_METHOD(Lanes, "a completion wakes a lane that has gone to sleep") {
  fake.hold();
  rig.write({{0, 0, 8}}, {.window = 1});
  rig.run_reactor();
  spin_until([&] { return fake.all_armed(); });
  fake.release();
  CHECK(rig.far.host->wait([](const Heard& heard) { return !heard.order.empty(); }).order ==
        Order{"arrival"});
}

}  // namespace
}  // namespace kvferry::test
