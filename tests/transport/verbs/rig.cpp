#include "rig.hpp"

#include <algorithm>
#include <cstring>
#include <random>
#include <thread>

#include "common/catch.hpp"

namespace kvferry::test {
namespace {

constexpr std::chrono::seconds patience{60};

// Its length is a prime, so bytes that land at the wrong offset differ. Each call gives other bytes.
std::vector<std::byte> noise(std::size_t size) {
  static std::minstd_rand random(1);
  std::vector<std::byte> block(8191);
  for (std::byte& byte : block) byte = static_cast<std::byte>(random() >> 8U);
  std::vector<std::byte> bytes(size);
  for (std::size_t at = 0; at < size; at += block.size()) {
    std::memcpy(&bytes[at], block.data(), std::min(block.size(), size - at));
  }
  return bytes;
}

Pieces spans_of(RegionId region, const std::vector<Piece>& pieces, std::uint64_t Piece::* offset) {
  Pieces side{.groups = {{.fields = 1, .spans = static_cast<std::uint32_t>(pieces.size())}},
              .fields = {{.region = region}}};
  for (const Piece& piece : pieces) side.spans.push_back({piece.*offset, piece.length});
  return side;
}

std::weak_ptr<Transfer> submit(Lane& lane, std::shared_ptr<Transfer> transfer) {
  std::weak_ptr<Transfer> watched = transfer;
  lane.submit(std::move(transfer));
  return watched;
}

}  // namespace

void spin_until(const std::function<bool()>& done) {
  const auto deadline = Clock::now() + patience;
  while (!done()) {
    if (Clock::now() > deadline) FAIL("what was awaited did not happen");
    std::this_thread::yield();
  }
}

void Host::note(const char* what, const std::function<void()>& change) {
  const std::lock_guard lock(mutex_);
  heard_.order.emplace_back(what);
  change();
  changed_.notify_all();
}

void Host::on_arrival(Arrival arrival) {
  note("arrival", [&] { heard_.arrivals.push_back(std::move(arrival)); });
}
void Host::on_ended(TransferId transfer, Outcome outcome) {
  note("ended", [&] { heard_.ended.emplace(transfer, std::move(outcome)); });
}
void Host::on_failure(Outcome cause) {
  note("failure", [&] { heard_.failures.push_back(std::move(cause)); });
}
void Host::on_closed(bool fenced) {
  note("closed", [&] { heard_.closed.push_back(fenced); });
}
void Host::on_let_go(TransferId transfer) {
  note("let go", [&] { heard_.let_go.push_back(transfer); });
}

Heard Host::heard() const {
  const std::lock_guard lock(mutex_);
  return heard_;
}

Heard Host::wait(const std::function<bool(const Heard&)>& done) const {
  std::unique_lock lock(mutex_);
  const bool in_time = changed_.wait_for(lock, patience, [&] { return done(heard_); });
  CAPTURE(heard_.failures);
  REQUIRE(in_time);
  return heard_;
}

Side::Side(const verbs::Api* api, const VerbsConfig& config, std::size_t bytes)
    : memory(noise(bytes)),
      fabric(api != nullptr ? verbs::open_fabric(*api, config, counters)
                            : verbs::open_fabric(config, counters)),
      lane(fabric->make_lane(0)) {
  registry.add({.bytes = memory, .keys = fabric->enroll(memory)});
  region = registry.describe({}).front();
}

std::vector<Piece> scattered(std::size_t count, std::size_t length) {
  std::vector<Piece> pieces(count);
  for (std::size_t i = 0; i < count; ++i) pieces[i] = {i * (length + 1), (count - 1 - i) * length, length};
  return pieces;
}

Rig::Rig(const FakeVerbs* fake, const RigConfig& config)
    : api(fake != nullptr ? std::optional(fake->api()) : std::nullopt),
      near(api ? &*api : nullptr, config.near, config.bytes),
      far(api ? &*api : nullptr, config.far, config.bytes) {
  near.lane->connect(far.lane->address());
  far.lane->connect(near.lane->address());
  if (!config.started) return;
  start(near);
  start(far);
}

void Rig::start(Side& side) {
  spin_until([&] { return side.lane->probe(); });
  side.lane->start(reactor, side.host);
}

Rig::~Rig() { reactor.stop(); }

void Rig::run_reactor() {
  reactor.start([this](Clock::time_point) {
    near.fabric->tick();
    far.fabric->tick();
  });
}

void Rig::settle() {
  while (near.lane->drive(false) != Step::idle || far.lane->drive(false) != Step::idle) {
  }
}

std::shared_ptr<Transfer> Rig::prepare(Direction direction, const std::vector<Piece>& pieces, Mark mark) {
  const auto sides = std::make_shared<std::pair<Pieces, Pieces>>(
      spans_of(near.region.id, pieces, &Piece::local), spans_of(far.region.id, pieces, &Piece::remote));
  const TransferId id = ++last_id;
  TransferSpec spec{.direction = direction,
                    .local = &sides->first,
                    .remote = &sides->second,
                    .owner = sides,
                    .mark = std::move(mark),
                    .done = [host = near.host, id](const Outcome&) { host->on_let_go(id); }};
  auto transfer = std::make_shared<Transfer>(near.registry, spec);
  transfer->id = id;
  transfer->remote_bases = {far.region.address};
  transfer->remote_keys = {far.region.keys.front()};
  return transfer;
}

std::weak_ptr<Transfer> Rig::write(const std::vector<Piece>& pieces, Mark mark) {
  return submit(*near.lane, prepare(Direction::write, pieces, std::move(mark)));
}

std::weak_ptr<Transfer> Rig::read(const std::vector<Piece>& pieces) {
  return submit(*near.lane, prepare(Direction::read, pieces));
}

bool Rig::same(const std::vector<Piece>& pieces) const {
  return std::ranges::all_of(pieces, [&](const Piece& piece) {
    return std::memcmp(&near.memory[piece.local], &far.memory[piece.remote], piece.length) == 0;
  });
}

void check_mixed_traffic(Rig& rig, int transfers) {
  std::mt19937 random(7);
  std::vector<std::byte> near_expected = rig.near.memory;
  std::vector<std::byte> far_expected = rig.far.memory;
  std::map<TransferId, Arrival> marked;
  const std::size_t share = rig.near.memory.size() / static_cast<std::size_t>(transfers);
  for (int i = 0; i < transfers; ++i) {
    const std::size_t count = 1 + random() % (i % 2 == 0 ? 3 : 300);
    std::vector<Piece> pieces = scattered(count, 1 + random() % (share / count - 1));
    const auto kind = random() % 4;
    for (Piece& piece : pieces) {
      piece.local += share * i;
      piece.remote += share * i;
      std::byte* const local = &near_expected[piece.local];
      std::byte* const remote = &far_expected[piece.remote];
      std::memcpy(kind == 0 ? local : remote, kind == 0 ? remote : local, piece.length);
    }
    Mark mark;
    if (kind >= 2) {
      mark = {1 + random(), static_cast<std::uint32_t>(i), kind == 2, std::string(random() % 1025, 'n')};
      marked[rig.last_id + 1] = {.mark = mark, .bytes = count * pieces.front().length};
    }
    kind == 0 ? rig.read(pieces) : rig.write(pieces, mark);
  }

  const Heard near =
      rig.near.host->wait([&](const Heard& heard) { return std::ssize(heard.let_go) == transfers; });
  REQUIRE(near.failures.empty());
  const Heard far =
      rig.far.host->wait([&](const Heard& heard) { return heard.arrivals.size() >= marked.size(); });
  CHECK(near.ended.size() == transfers - marked.size());
  for (const auto& [id, outcome] : near.ended) CHECK((outcome.landed() && !marked.contains(id)));
  for (const Arrival& arrival : far.arrivals) {
    const auto expected = marked.extract(arrival.transfer);
    REQUIRE_FALSE(expected.empty());
    CHECK((Mark::members(arrival.mark) == Mark::members(expected.mapped().mark)));
    CHECK(arrival.bytes == expected.mapped().bytes);
  }
  CHECK(std::memcmp(rig.near.memory.data(), near_expected.data(), near_expected.size()) == 0);
  CHECK(std::memcmp(rig.far.memory.data(), far_expected.data(), far_expected.size()) == 0);
}

}  // namespace kvferry::test
