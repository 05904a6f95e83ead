// Packing, link to link. Cases tagged [transports] run on the fake library, and again on a device.
#include <sys/socket.h>

#include <cerrno>
#include <future>

#include "common/bytes.hpp"
#include "common/catch.hpp"
#include "common/random_batch.hpp"
#include "common/waiting.hpp"
#include "kvferry/batch.hpp"
#include "rig.hpp"
#include "transport/cuda/chores.hpp"
#include "transport/cuda/station.hpp"
#include "transport/link.hpp"
#include "transport/submit.hpp"
#include "transport/tcp/socket_pipe.hpp"
#include "transport/verbs/rings.hpp"

namespace kvferry::test {
namespace {

using verbs::Rings;

constexpr std::int64_t plenty = 64 * mib;
constexpr std::int64_t one_ring = Rings::ring_bytes;
constexpr std::size_t region_bytes = 8 * mib;

// An engine in miniature, whose link is ticked only by the test.
class End final : public LinkUser {
 public:
  End(const verbs::Api* api, const VerbsConfig& config)
      : side(api, config, region_bytes), threshold_(config.pack_threshold) {}

  void open(int socket) {
    spin_until([&] { return side.lane->probe(); });
    link->open({.transport = Transport::verbs,
                .messages = tcp::make_pipe(Descriptor(socket, "make a socket")),
                .direct = side.lane,
                .staging = side.lane->staging(budget),
                .pack_threshold = threshold_});
    reactor.start([this](Clock::time_point) {
      asleep_ = paused_.load();
      paused_.wait(true);
      asleep_ = false;
    });
  }
  void close() {
    link->close({Status::cancelled, "closed by the test"});
    resume();
    link->wait_until_closed();
  }
  void pause() {
    paused_ = true;
    REQUIRE(eventually([&] { return asleep_.load(); }));
  }
  void resume() {
    paused_ = false;
    paused_.notify_all();
  }
  void pass_ticks() const {
    for (long tick = 0; tick < Packer::patience_ticks; ++tick) link->tick(Clock::now());
  }
  [[nodiscard]] std::vector<Arrival> arrivals() const { return side.host->heard().arrivals; }

  void on_message(Link&, std::span<const std::byte>) override {}
  std::optional<Outcome> on_arrival(Link&, const Arrival& arrival) override {
    if (at_arrival) at_arrival();
    side.host->on_arrival(arrival);
    return arrival.outcome;
  }
  void on_closed(Link&, const Outcome&, bool fenced) override { side.host->on_closed(fenced); }

  RingBudget budget = plenty;
  cuda::Stations stations{0};
  cuda::Chores chores;
  Side side;
  Reactor reactor;
  std::function<void()> at_arrival;
  const std::shared_ptr<Link> link = std::make_shared<Link>(
      Link::Context{reactor, side.registry, side.counters, *this, 1h, stations, chores}, 1, "the peer");

 private:
  const std::uint64_t threshold_;
  std::atomic<bool> paused_ = false;
  std::atomic<bool> asleep_ = false;
};

struct Ends {
  explicit Ends(const VerbsConfig& near_config = {}, const VerbsConfig& far_config = {})
      : fake(transports().front() == Transport::verbs ? nullptr : std::make_unique<FakeVerbs>()),
        api(fake ? std::optional(fake->api()) : std::nullopt),
        near(api ? &*api : nullptr, near_config),
        far(api ? &*api : nullptr, far_config) {
    near.side.lane->connect(far.side.lane->address());
    far.side.lane->connect(near.side.lane->address());
    std::array<int, 2> sockets{};
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, sockets.data()) == 0);
    near.open(sockets[0]);
    far.open(sockets[1]);
  }
  Ends(const Ends&) = delete;
  Ends& operator=(const Ends&) = delete;
  ~Ends() {
    for (End* end : {&near, &far}) {
      end->close();
      end->reactor.stop();
    }
  }

  [[nodiscard]] LocalRegion local() const { return {near.side.region.id, region_bytes}; }
  [[nodiscard]] RemoteRegion remote() const { return {far.side.region.id, region_bytes}; }
  [[nodiscard]] std::uint64_t requests() const {
    return near.side.counters.work_requests.value() + far.side.counters.work_requests.value();
  }

  // The ends' copies and the test's own use of memory meet at these locks, which ThreadSanitizer can see.
  void synchronise() {
    for (End* end : {&near, &far}) end->side.registry.close_window(~WindowId{0});
  }

  std::future<Outcome> start(const Batch& batch, Direction direction = Direction::write, Mark mark = {}) {
    synchronise();
    return submit(*near.link, batch, direction, std::move(mark));
  }
  Outcome finish(auto&& transfer) {
    REQUIRE(transfer.wait_for(patience) == std::future_status::ready);
    synchronise();
    return transfer.get();
  }

  // Checks that exactly `copies` moved, and gives the work requests that both ends spent on them.
  std::uint64_t move(const Batch& batch, const std::vector<Copy>& copies, Direction direction,
                     Mark mark = {}) {
    const bool writing = direction == Direction::write;
    Bytes& source = (writing ? near : far).side.memory;
    Bytes& destination = (writing ? far : near).side.memory;
    fill(source, ++seed);
    wipe(destination);
    expected = destination;
    for (const Copy& copy : copies) {
      std::memcpy(&expected[writing ? copy.remote_offset : copy.local_offset],
                  &source[writing ? copy.local_offset : copy.remote_offset], copy.length);
    }
    const std::uint64_t before = requests();
    auto transfer = start(batch, direction, std::move(mark));
    REQUIRE(finish(transfer) == Outcome());
    REQUIRE(same(destination, expected));
    return requests() - before;
  }
  std::uint64_t move(const std::vector<Copy>& copies, Direction direction = Direction::write,
                     Mark mark = {}) {
    return move(batch_of(copies), copies, direction, std::move(mark));
  }
  [[nodiscard]] Batch batch_of(const std::vector<Copy>& copies) const {
    return Batch().add(local(), remote(), copies);
  }

  WindowId open_window() {
    const WindowId window = far.side.registry.new_window_ids(1);
    far.side.registry.open_window(window, far.link->id(), {{remote().id, 0, region_bytes}});
    return window;
  }

  const std::unique_ptr<FakeVerbs> fake;
  const std::optional<verbs::Api> api;
  End near;
  End far;
  std::uint64_t seed = 0;
  Bytes expected;
};

std::vector<Copy> apart(std::size_t count, std::size_t length) {
  std::vector<Copy> copies;
  for (const Piece& piece : scattered(count, length)) copies.push_back({piece.local, piece.remote, length});
  return copies;
}

// 256,000 small bytes and 3 MiB in one run.
std::vector<Copy> mixed() {
  std::vector<Copy> copies = apart(1000, 256);
  copies.insert(copies.begin() + 500, {mib, 2 * mib, 3 * mib});
  return copies;
}

bool is_open(const std::future<Outcome>& transfer) {
  return transfer.wait_for(0s) == std::future_status::timeout;
}

TEST_CASE_METHOD(Ends, "small pieces go round the ring several times, in few requests", "[transports]") {
  const Direction direction = GENERATE(Direction::write, Direction::read);
  CHECK(near.budget + far.budget == 2 * plenty);
  const std::vector<Copy> copies = apart(8000, 999);
  static_assert(8000 * 999 > 4 * Rings::ring_bytes);
  CHECK(move(copies, direction) < 200);
  CHECK((near.budget == plenty - one_ring && far.budget == plenty - one_ring));
  CHECK(far.arrivals().empty());
}

TEST_CASE_METHOD(Ends, "pieces are packed up to the threshold, if there are enough of them") {
  CHECK(move(apart(min_packed_runs, 1025)) == min_packed_runs);
  CHECK(move(apart(min_packed_runs - 1, 1024)) == min_packed_runs - 1);
  CHECK(near.budget + far.budget == 2 * plenty);
  CHECK(move(apart(min_packed_runs, 1024)) < 5);
}

TEST_CASE("a threshold of 0 at either end turns packing off") {
  const bool at_near = GENERATE(true, false);
  Ends ends({.pack_threshold = at_near ? 0 : 1024}, {.pack_threshold = at_near ? 1024 : 0});
  CHECK(ends.move(apart(500, 8), GENERATE(Direction::write, Direction::read)) == 500);
}

TEST_CASE("batches of any shape move exactly their pieces, however they are divided") {
  const int threshold = GENERATE(64, 1024, 1 << 20);
  Ends ends({.pack_threshold = threshold});
  for (unsigned seed = 0; seed < 20; ++seed) {
    CAPTURE(threshold, seed);
    RandomBatch random(seed, ends.local(), ends.remote());
    for (Copy copy : apart(min_packed_runs, 16)) {
      copy = {copy.local_offset + 4 * mib, copy.remote_offset + 4 * mib, copy.length};
      random.batch.add(ends.local(), ends.remote(), random.copies.emplace_back(copy));
    }
    ends.move(random.batch, random.copies, seed % 2 == 0 ? Direction::write : Direction::read);
  }
}

TEST_CASE_METHOD(Ends, "without a ring, pieces go directly until there is one again") {
  const Direction direction = GENERATE(Direction::write, Direction::read);
  SECTION("no budget here") { near.budget = one_ring - 1; }
  SECTION("no budget there") { far.budget = one_ring - 1; }
  SECTION("no locked memory") { fake->nic(0).registration_error = ENOMEM; }
  const std::int64_t budgets = near.budget + far.budget;
  CHECK(move(apart(500, 64), direction) == 500);
  CHECK(move(mixed(), direction) > 1000);
  CHECK(eventually([&] { return near.budget + far.budget == budgets; }));

  near.budget = far.budget = plenty;
  fake->nic(0).registration_error = 0;
  near.pass_ticks();
  far.pass_ticks();
  CHECK(move(apart(500, 64), direction) < 5);
}

TEST_CASE_METHOD(Ends, "unused rings are given back, and made again", "[transports]") {
  for (int round = 0; round < 3; ++round) {
    CHECK(move(apart(2000, 300)) < 20);
    CHECK(move(apart(2000, 300), Direction::read) < 20);
    CHECK(near.budget == plenty - 2 * one_ring);
    static_assert(4 * one_ring < 7 * mib);
    REQUIRE(eventually([&] {
      near.pass_ticks();
      far.pass_ticks();
      return near.budget + far.budget == 2 * plenty;
    }));
  }
}

TEST_CASE_METHOD(Ends, "a mixed batch is one transfer, heard of once and whole", "[transports]") {
  constexpr std::uint64_t bytes = 256'000 + 3 * mib;
  const Mark mark{GENERATE(true, false) ? open_window() : no_window, 3, false, "note"};
  std::atomic<bool> whole = false;
  far.at_arrival = [&] { whole = same(far.side.memory, expected); };
  CHECK(move(mixed(), Direction::write, mark) < 30);
  CHECK(whole);
  const std::vector<Arrival> arrivals = far.arrivals();
  REQUIRE(arrivals.size() == 1);
  CHECK((Mark::members(arrivals[0].mark) == Mark::members(mark)));
  CHECK(arrivals[0].bytes == bytes);

  CHECK(move(mixed()) < 30);
  CHECK(move(mixed(), Direction::read) < 30);
  CHECK(far.arrivals().size() == 1);
  CHECK(near.side.counters.bytes_written.value() == 2 * bytes);
  CHECK(near.side.counters.bytes_read.value() == bytes);
  if (!fake) return;
  CHECK(std::ranges::count(fake->requests(), 512 * kib, &FakeRequest::bytes) == 3 * 6);
}

TEST_CASE_METHOD(Ends, "one piece out of bounds keeps every byte of its batch from moving") {
  std::vector<Copy> copies = GENERATE(apart(1000, 256), mixed());
  copies.push_back({0, region_bytes - 7, 8});
  wipe(far.side.memory);
  CHECK(finish(start(batch_of(copies))).status == Status::out_of_bounds);
  CHECK(untouched(far.side.memory));
  CHECK(move(apart(1000, 256)) < 10);
}

TEST_CASE_METHOD(Ends, "a mixed write whose packed half is refused fails, unheard of") {
  const WindowId window = open_window();
  far.side.registry.close_window(window);
  CHECK(finish(start(batch_of(mixed()), Direction::write, {window})).status == Status::cancelled);
  move(mixed());
  CHECK(far.arrivals().empty());
}

TEST_CASE_METHOD(Ends, "a stopped mixed write is held for as long as the NIC has its direct half") {
  move(mixed());
  const WindowId window = open_window();
  fake->hold();
  const std::uint64_t before = requests();
  auto written = start(batch_of(mixed()), Direction::write, {window});
  REQUIRE(eventually([&] { return requests() > before + 6; }));  // More than the packed half takes.
  near.link->stop_writes(window, {Status::cancelled, "enough"});
  CHECK(finish(start(Batch(), Direction::write, {.note = "a round trip later"})) == Outcome());
  CHECK(is_open(written));
  far.side.registry.close_window(window);
  fake->release();
  CHECK(finish(written).reason == "enough");
  CHECK(move(mixed()) < 30);
  CHECK(far.arrivals().size() == 1);
}

TEST_CASE_METHOD(Ends, "a paused target gives no word and no credit, and keeps its ring", "[transports]") {
  move(apart(1000, 256));
  wipe(far.side.memory);
  far.pause();
  const std::uint64_t before = near.side.counters.work_requests.value();
  const auto sent = [&] { return near.side.counters.work_requests.value() - before; };
  auto fits = start(batch_of(apart(200, 8)));
  auto overflows = start(batch_of(apart(8000, 999)));
  // The credits for the first write's two slots may be held back too.
  REQUIRE(eventually([&] { return sent() >= Rings::slots - 3; }));
  near.pass_ticks();
  CHECK(sent() <= Rings::slots);
  CHECK(near.budget == plenty - one_ring);
  CHECK((is_open(fits) && is_open(overflows)));
  CHECK(untouched(far.side.memory));

  SECTION("it resumes") {
    far.resume();
    CHECK(finish(fits) == Outcome());
    CHECK(finish(overflows) == Outcome());
    return;
  }
  SECTION("the writer gives up") {
    near.close();
    far.resume();
    far.link->wait_until_closed();
  }
  SECTION("it closes") {
    far.close();
    near.link->wait_until_closed();
  }
  CHECK_FALSE(finish(fits).landed());
  CHECK_FALSE(finish(overflows).landed());
  CHECK(untouched(far.side.memory));
  CHECK(far.side.host->heard().closed == std::vector{true});
  CHECK(near.budget + far.budget == 2 * plenty);
}

}  // namespace
}  // namespace kvferry::test
