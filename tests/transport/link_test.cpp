// The definition of a link. Every transport passes it.
#include <future>

#include "common/bytes.hpp"
#include "common/catch.hpp"
#include "common/random_batch.hpp"
#include "common/waiting.hpp"
#include "transport/hub.hpp"
#include "transport/shm/shared_file.hpp"
#include "transport/submit.hpp"

namespace kvferry::test {
namespace {

struct Memory {
  std::unique_ptr<shm::Mapping> mapping;
  Descriptor file;
  std::span<std::byte> bytes;
  RegionId id = 0;

  [[nodiscard]] LocalRegion local() const { return {id, bytes.size()}; }
  [[nodiscard]] RemoteRegion remote() const { return {id, bytes.size()}; }
};

struct Heard {
  std::vector<wire::Bytes> messages;
  std::vector<Arrival> arrivals;
  std::vector<bool> fenced;
};

class End final : public LinkUser {
 public:
  explicit End(const EngineConfig& config) : hub(config, *this) {
    hub.start([] {});
  }
  ~End() override { hub.close(); }

  Memory& memory(std::size_t size, bool shared = false) {
    Memory& made = memories_.emplace_back();
    made.file = shm::make_shared_file(size);
    made.mapping = std::make_unique<shm::Mapping>(made.file, shm::Mapping::Rights::read_write);
    made.bytes = made.mapping->bytes();
    wipe(made.bytes);
    made.id = hub.add_region(made.bytes, "", shared ? made.file.get() : -1);
    return made;
  }

  Heard heard() {
    const std::lock_guard lock(mutex_);
    return heard_;
  }

  /// A hub's copies and the test's own use of memory meet at this lock, which ThreadSanitizer can see, unlike
  /// the order that a ring or a NIC gives them.
  void synchronise() { hub.registry().close_window(~WindowId{0}); }

  void on_message(Link&, std::span<const std::byte> message) override {
    const std::lock_guard lock(mutex_);
    heard_.messages.emplace_back(message.begin(), message.end());
  }
  std::optional<Outcome> on_arrival(Link& link, const Arrival& arrival) override {
    if (arrival.mark.note == "then close") link.close({Status::cancelled, "done"});
    const std::lock_guard lock(mutex_);
    heard_.arrivals.push_back(arrival);
    return arrival.mark.note == "refuse me" ? Outcome{Status::mismatch, "as asked"} : arrival.outcome;
  }
  void on_closed(Link&, const Outcome&, bool fenced) override {
    const std::lock_guard lock(mutex_);
    heard_.fenced.push_back(fenced);
  }

 private:
  std::deque<Memory> memories_;
  std::mutex mutex_;
  Heard heard_;

 public:
  Hub hub;
};

struct Pair {
  explicit Pair(const EngineConfig& config)
      : near(config), far(config), link(near.hub.link_to(far.hub.address().text())) {
    std::promise<Outcome> opened;
    auto result = opened.get_future();
    link->when_open([&](const Outcome& outcome) { opened.set_value(outcome); });
    REQUIRE(result.get() == Outcome());
    REQUIRE(link->transport() == config.transport);
    REQUIRE(eventually(
        [&] { return !far.hub.links().empty() && far.hub.links()[0]->transport() == config.transport; }));
    back = far.hub.links()[0];
  }
  explicit Pair(Transport transport)
      : Pair(EngineConfig{.transport = transport, .deadlines = {.fence = patience}}) {}

  std::future<Outcome> start(const Batch& batch, Direction direction = Direction::write, Mark mark = {}) {
    far.synchronise();
    return submit(*link, batch, direction, std::move(mark));
  }

  Outcome run(const Batch& batch, Direction direction = Direction::write, Mark mark = {}) {
    Outcome outcome = start(batch, direction, std::move(mark)).get();
    if (direction == Direction::read) {  // Its server may not have come to that lock yet, but will for this.
      const auto answered = std::make_shared<std::promise<void>>();
      const std::future<void> answer = answered->get_future();
      link->describe({0}, [answered](const Outcome&, const auto&) { answered->set_value(); });
      answer.wait();
    }
    far.synchronise();
    return outcome;
  }

  WindowId window_on(const Memory& memory, std::uint64_t size) {
    const WindowId window = far.hub.registry().new_window_ids(1);
    far.hub.registry().open_window(window, back->id(), {{memory.id, 0, size}});
    return window;
  }

  End near;
  End far;
  std::shared_ptr<Link> link;
  std::shared_ptr<Link> back;
};

Batch one_copy(const Memory& ours, const Memory& theirs, Copy copy) {
  return Batch().add(ours.local(), theirs.remote(), copy);
}
Batch whole(const Memory& ours, const Memory& theirs) {
  return one_copy(ours, theirs, {0, 0, ours.bytes.size()});
}

TEST_CASE("writes and reads of any shape move exactly their pieces", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  const bool shared = GENERATE(false, true);
  Memory& ours = pair.near.memory(RandomBatch::region_bytes, shared);
  Memory& theirs = pair.far.memory(RandomBatch::region_bytes, shared);
  for (unsigned seed = 0; seed < 24; ++seed) {
    CAPTURE(shared, seed);
    const RandomBatch random(seed + (shared ? 100 : 0), ours.local(), theirs.remote());
    const bool writing = seed % 2 == 0;
    const std::span<std::byte> source = writing ? ours.bytes : theirs.bytes;
    const std::span<std::byte> destination = writing ? theirs.bytes : ours.bytes;
    fill(source, seed);
    wipe(destination);
    Bytes expected(destination.begin(), destination.end());
    for (const Copy& piece : random.copies) {
      std::memcpy(expected.data() + (writing ? piece.remote_offset : piece.local_offset),
                  source.data() + (writing ? piece.local_offset : piece.remote_offset), piece.length);
    }
    REQUIRE(pair.run(random.batch, writing ? Direction::write : Direction::read) == Outcome());
    REQUIRE(same(destination, expected));
  }
}

TEST_CASE("sizes on both sides of every threshold arrive whole, at odd addresses", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  const bool shared = GENERATE(false, true);
  Memory& ours = pair.near.memory(9 << 20, shared);
  Memory& theirs = pair.far.memory(9 << 20);
  fill(ours.bytes, 3);
  for (const std::uint64_t near : {2, 1 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 8 << 20}) {
    for (const std::uint64_t size : {near - 1, near, near + 1}) {
      CAPTURE(shared, size);
      wipe(theirs.bytes.first(size + 100));
      REQUIRE(pair.run(one_copy(ours, theirs, {5, 3, size})) == Outcome());
      REQUIRE(holds(theirs.bytes.subspan(3, size), 3, 5));
      REQUIRE((untouched(theirs.bytes.first(3)) && untouched(theirs.bytes.subspan(size + 3, 97))));
    }
  }
}

TEST_CASE("a long list of spans, between page lists, is checked whole and lands whole", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  const Direction direction = GENERATE(Direction::write, Direction::read);
  constexpr std::uint64_t count = 9001;
  constexpr std::uint64_t length = 24;
  const bool shared = GENERATE(false, true);
  Memory& ours = pair.near.memory((count + 2) * length, shared);
  Memory& theirs = pair.far.memory(ours.bytes.size(), shared);
  const std::span<std::byte> destination = direction == Direction::write ? theirs.bytes : ours.bytes;
  fill(direction == Direction::write ? ours.bytes : theirs.bytes, 12);
  Batch batch;
  const auto add_page = [&](std::uint32_t page) {
    const PageField field{ours.local(), theirs.remote(), 0, 0, length, length, length};
    batch.add_pages({&page, 1}, {&page, 1}, {&field, 1});
  };
  add_page(count);
  for (std::uint64_t i = count; i-- > 0;)
    batch.add(ours.local(), theirs.remote(), {i * length, i * length, length});
  add_page(count + 1);

  CHECK(pair.run(Batch(batch).add(ours.local(), theirs.remote(), {0, theirs.bytes.size(), 1}), direction)
            .status == Status::out_of_bounds);
  CHECK(untouched(destination));
  CHECK(pair.run(batch, direction) == Outcome());
  CHECK(holds(destination, 12));
}

TEST_CASE("a target that closes the moment it hears of a write still answers it", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  Memory& ours = pair.near.memory(GENERATE(64, 1 << 20));
  CHECK(pair.run(whole(ours, pair.far.memory(1 << 20)), Direction::write, {.note = "then close"}) ==
        Outcome());
}

TEST_CASE("many transfers at once, from several threads, each end once", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  constexpr std::uint64_t cell = 20 << 10;
  constexpr std::uint64_t each = 100;
  Memory& ours = pair.near.memory(4 * each * cell, GENERATE(false, true));
  Memory& theirs = pair.far.memory(ours.bytes.size());
  fill(ours.bytes, 4);
  const auto write_share = [&](std::uint64_t thread) {
    std::vector<std::future<Outcome>> open;
    for (std::uint64_t i = thread * each; i < (thread + 1) * each; ++i) {
      const std::uint64_t split = 1 + i * 977 % (cell - 1);
      open.push_back(pair.start(one_copy(ours, theirs, {i * cell, i * cell, split})));
      open.push_back(pair.start(one_copy(ours, theirs, {i * cell + split, i * cell + split, cell - split})));
    }
    return std::ranges::all_of(open, [](auto& transfer) { return transfer.get().landed(); });
  };
  std::array<std::future<bool>, 4> threads;
  for (std::uint64_t thread = 0; thread < threads.size(); ++thread)
    threads.at(thread) = std::async(std::launch::async, write_share, thread);
  for (auto& thread : threads) CHECK(thread.get());
  pair.far.synchronise();
  CHECK(holds(theirs.bytes, 4));
  CHECK(pair.near.hub.counters().bytes_written.value() == ours.bytes.size());
}

TEST_CASE("messages arrive whole and in order, in both directions", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  std::vector<wire::Bytes> messages;
  for (const std::size_t size : {0, 1, 300 << 10, 7, 70 << 10}) fill(messages.emplace_back(size), size);
  for (const wire::Bytes& message : messages) {
    pair.link->send(message);
    pair.back->send(message);
  }
  CHECK(eventually(
      [&] { return pair.far.heard().messages == messages && pair.near.heard().messages == messages; }));
}

TEST_CASE("a mark arrives behind its bytes, and the target's word is the writer's outcome", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  Memory& ours = pair.near.memory(3 << 20);
  Memory& theirs = pair.far.memory(3 << 20);
  fill(ours.bytes, 5);
  const WindowId window = pair.window_on(theirs, theirs.bytes.size());
  auto written = pair.start(whole(ours, theirs), Direction::write, {window, 7, false, "note"});
  REQUIRE(eventually([&] { return !pair.far.heard().arrivals.empty(); }));
  CHECK(holds(theirs.bytes, 5));
  CHECK(written.get() == Outcome());
  const Arrival arrival = pair.far.heard().arrivals.at(0);
  CHECK(Mark::members(arrival.mark) == std::tuple(window, 7U, false, "note"));
  CHECK(arrival.bytes == ours.bytes.size());

  CHECK(pair.run(Batch(), Direction::write, {.note = "refuse me"}) == Outcome{Status::mismatch, "as asked"});
}

TEST_CASE("a range past a region, an unknown region and a length that wraps are refused", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  const Direction direction = GENERATE(Direction::write, Direction::read);
  Memory& ours = pair.near.memory(1 << 20);
  Memory& theirs = pair.far.memory(64 << 10);
  const std::span<std::byte> destination = direction == Direction::write ? theirs.bytes : ours.bytes;
  fill(direction == Direction::write ? ours.bytes : theirs.bytes, 6);

  Batch good_then_bad = one_copy(ours, theirs, {0, 0, 10});
  good_then_bad.add(ours.local(), theirs.remote(), {10, 1, 64 << 10});
  for (const Batch& batch : {good_then_bad, one_copy(ours, theirs, {0, ~std::uint64_t{0} - 3, 8}),
                             Batch().add(ours.local(), {theirs.id + 99, 100}, {0, 0, 8})}) {
    CHECK(pair.run(batch, direction).status == Status::out_of_bounds);
  }
  // A verbs target's CPU never sees them: there the initiator checks first, and the NIC would check again.
  CHECK(pair.far.hub.counters().refused_transfers.value() == (pair.link->direct() ? 0 : 3));
  CHECK(pair.run(one_copy(ours, theirs, {1 << 20, 0, 1}), direction).status == Status::out_of_bounds);
  CHECK(untouched(destination));
  CHECK(pair.run(one_copy(ours, theirs, {0, 0, 8}), direction) == Outcome());
}

TEST_CASE("a region that is registered again at the same address is a new one", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  Memory& ours = pair.near.memory(64 << 10);
  Memory& theirs = pair.far.memory(64 << 10);
  fill(ours.bytes, 7);
  const Batch stale = whole(ours, theirs);
  REQUIRE(pair.run(stale) == Outcome());
  pair.far.hub.remove_region(theirs.id);
  wipe(theirs.bytes);
  theirs.id = pair.far.hub.add_region(theirs.bytes, "", -1);
  REQUIRE(pair.run(Batch(), Direction::write, {.note = "behind the news of the removal"}) == Outcome());

  CHECK(pair.run(stale).status == Status::out_of_bounds);
  CHECK(untouched(theirs.bytes));
  CHECK(pair.run(whole(ours, theirs)) == Outcome());
  CHECK(holds(theirs.bytes, 7));
}

TEST_CASE("memory that is unregistered during a transfer is never touched again", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  Memory& ours = pair.near.memory(32 << 20, GENERATE(false, true));
  Memory& theirs = pair.far.memory(32 << 20);
  REQUIRE(pair.run(one_copy(ours, theirs, {0, 0, 1})) == Outcome());
  fill(ours.bytes, 8);
  auto written = pair.start(whole(ours, theirs));
  SECTION("the destination") {
    pair.far.hub.remove_region(theirs.id);
    wipe(theirs.bytes);
    written.get();
    pair.far.hub.close();
    CHECK(untouched(theirs.bytes));
  }
  SECTION("the source") {
    pair.near.hub.remove_region(ours.id);
    wipe(ours.bytes);
    const bool landed = written.get().landed();
    pair.far.synchronise();
    CHECK((!landed || holds(theirs.bytes, 8)));
    CHECK_FALSE(pair.link->closing());
  }
}

TEST_CASE("stopping a write keeps the link, and what is read afterwards never counts", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  Memory& ours = pair.near.memory(8 << 20, GENERATE(false, true));
  Memory& theirs = pair.far.memory(8 << 20);
  for (unsigned round = 0; round < 6; ++round) {
    fill(ours.bytes, round);
    const WindowId window = pair.window_on(theirs, theirs.bytes.size());
    auto written = pair.start(whole(ours, theirs), Direction::write, {window});
    std::this_thread::sleep_for(round * 300us);  // Only varies the moment.
    pair.link->stop_writes(window, {Status::cancelled, "enough"});
    const Outcome outcome = written.get();
    CHECK((outcome.landed() || outcome.reason == "enough"));
    wipe(ours.bytes);
    // This follows it on the same lane.
    REQUIRE(pair.run(one_copy(ours, pair.far.memory(1 << 20), {0, 0, 1 << 20})) == Outcome());
    const auto counted = [&](const Arrival& arrival) {
      return arrival.mark.window == window && arrival.outcome.landed();
    };
    if (std::ranges::any_of(pair.far.heard().arrivals, counted)) CHECK(holds(theirs.bytes, round));
  }
}

TEST_CASE("after the fence nothing lands, and every transfer has ended", "[transports]") {
  Pair pair(EACH_TRANSPORT());
  Memory& ours = pair.near.memory(16 << 20);
  Memory& theirs = pair.far.memory(16 << 20);
  fill(ours.bytes, 9);
  REQUIRE(pair.run(one_copy(ours, theirs, {0, 0, 1})) == Outcome());
  std::vector<std::future<Outcome>> open(4);
  for (auto& transfer : open) transfer = pair.start(whole(ours, theirs));
  pair.back->close({Status::cancelled, "fenced"});
  pair.back->wait_until_closed();
  CHECK(pair.far.heard().fenced == std::vector{true});
  wipe(theirs.bytes);

  for (auto& transfer : open) CHECK(transfer.wait_for(patience) == std::future_status::ready);
  pair.link->wait_until_closed();
  CHECK(pair.run(whole(ours, theirs)).status == Status::peer_lost);
  CHECK(untouched(theirs.bytes));
}

// On verbs the NIC does not know of windows, so rooms drain or fence instead.
TEST_CASE("a window admits only its own link's bytes, within its grant, while it is open") {
  Pair pair(GENERATE(Transport::tcp, Transport::shm));
  Memory& ours = pair.near.memory(1 << 20, GENERATE(false, true));
  Memory& theirs = pair.far.memory(1 << 20);
  fill(ours.bytes, 10);
  WindowId window = pair.window_on(theirs, theirs.bytes.size());
  Status expected = Status::cancelled;
  SECTION("closed") { pair.far.hub.registry().close_window(window); }
  SECTION("another link's") {
    pair.far.hub.registry().open_window(++window, pair.back->id() + 1, {{theirs.id, 0, 1 << 20}});
  }
  SECTION("too small") {
    window = pair.window_on(theirs, theirs.bytes.size() - 1);
    expected = Status::out_of_bounds;
  }
  CHECK(pair.run(whole(ours, theirs), Direction::write, {window}).status == expected);
  REQUIRE(pair.run(whole(ours, pair.far.memory(1 << 20))) == Outcome());
  CHECK(untouched(theirs.bytes));
}

TEST_CASE("with no ring to spare, a large write takes the small one") {
  Pair pair(EngineConfig{.transport = Transport::shm, .ring_budget = 0});
  Memory& ours = pair.near.memory(5 << 20, GENERATE(false, true));
  Memory& theirs = pair.far.memory(5 << 20);
  fill(ours.bytes, 11);
  CHECK(pair.run(whole(ours, theirs)) == Outcome());
  CHECK(holds(theirs.bytes, 11));
}

}  // namespace
}  // namespace kvferry::test
