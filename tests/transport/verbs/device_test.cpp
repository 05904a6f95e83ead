// Lane to lane on a real RDMA device.
#include <sys/mman.h>

#include <cstring>
#include <thread>

#include "common/catch.hpp"
#include "rig.hpp"

namespace kvferry::test {
namespace {

bool let_go(const Heard& heard) { return !heard.let_go.empty(); }
bool closed(const Heard& heard) { return !heard.closed.empty(); }

TEST_CASE("mixed traffic lands on a device", "[verbs]") {
  const int queue_pairs = GENERATE(1, 4);
  Rig rig(nullptr, {.near = {.queue_pairs = queue_pairs}, .far = {.queue_pairs = 4}, .bytes = 2 * mib});
  rig.run_reactor();
  check_mixed_traffic(rig, 100);
}

TEST_CASE("a striped write is whole when it arrives", "[verbs]") {
  const std::vector<Piece> whole{{1, 2, 3 * mib}};
  Rig rig(nullptr);
  rig.run_reactor();
  rig.write(whole, {.window = 1});
  const Heard heard = rig.far.host->wait([](const Heard& far) { return !far.order.empty(); });
  CHECK(rig.same(whole));
  CHECK(heard.arrivals.at(0).bytes == 3 * mib);
}

TEST_CASE("marks outwait a target that is paused for longer than the retries last", "[verbs]") {
  constexpr std::uint32_t chunks = 200;
  Rig rig(nullptr, {.bytes = mib, .started = false});
  rig.start(rig.near);
  rig.run_reactor();
  for (std::uint32_t chunk = 0; chunk < chunks; ++chunk)
    rig.write({{0, 0, 8}}, {.window = 1, .chunk = chunk});
  std::this_thread::sleep_for(std::chrono::milliseconds(1500));  // The pause is what is tested.
  REQUIRE(rig.near.host->heard().failures.empty());
  rig.start(rig.far);
  rig.far.host->wait([](const Heard& heard) { return heard.arrivals.size() == chunks; });
}

TEST_CASE("a write after the fence leaves the destination unchanged", "[verbs]") {
  Rig rig(nullptr, {.bytes = mib});
  rig.run_reactor();
  const std::vector<std::byte> before = rig.far.memory;
  rig.far.lane->close();
  REQUIRE(rig.far.host->wait(closed).closed == std::vector{true});

  rig.write({{0, 0, mib}}, {.window = 1});
  const Heard heard = rig.near.host->wait(let_go);
  REQUIRE(heard.order == std::vector<std::string>{"failure", "let go"});
  CHECK(heard.failures[0].status == Status::peer_lost);
  CHECK(std::memcmp(rig.far.memory.data(), before.data(), mib) == 0);
  rig.near.lane->close();
  CHECK(rig.near.host->wait(closed).closed == std::vector{true});
}

TEST_CASE("a fence in the middle of a write stops it for good", "[verbs]") {
  constexpr int writes = 64;
  Rig rig(nullptr);
  rig.run_reactor();
  for (int i = 0; i < writes; ++i) rig.write({{0, 0, 4 * mib}});
  rig.far.lane->close();
  REQUIRE(rig.far.host->wait(closed).closed == std::vector{true});
  std::memset(rig.far.memory.data(), 0, 4 * mib);

  rig.near.host->wait([](const Heard& heard) { return heard.let_go.size() == writes; });
  CHECK(std::memcmp(rig.far.memory.data(), std::vector<std::byte>(4 * mib).data(), 4 * mib) == 0);
}

TEST_CASE("a revoked write drains on a device", "[verbs]") {
  Rig rig(nullptr);
  rig.write(scattered(20'000, 64), {.window = 1}).lock()->local().revoke();
  rig.run_reactor();
  CHECK(rig.near.host->wait(let_go).ended.at(1) == Access::revoked_outcome());
  rig.write(scattered(100, 64), {.window = 2});
  CHECK(rig.far.host->wait([](const Heard& far) { return !far.order.empty(); }).arrivals.at(0).transfer == 2);
}

TEST_CASE("a device refuses a dead key", "[verbs]") {
  Rig rig(nullptr, {.bytes = mib});
  rig.run_reactor();
  rig.far.registry.remove(rig.far.region.id);
  rig.write({{0, 0, 100}});
  const Heard heard = rig.near.host->wait(let_go);
  REQUIRE(heard.order == std::vector<std::string>{"failure", "let go"});
  CHECK(heard.failures[0].status == Status::out_of_bounds);
}

TEST_CASE("a device refuses read-only memory", "[verbs]") {
  Counters counters;
  const auto fabric = verbs::open_fabric({}, counters);
  void* const pages = mmap(nullptr, 64 * kib, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  REQUIRE(pages != MAP_FAILED);
  const Outcome outcome = thrown_by([&] { fabric->enroll({static_cast<std::byte*>(pages), 64 * kib}); });
  munmap(pages, 64 * kib);
  CAPTURE(outcome);
  CHECK(mentions(outcome.reason, "read-only"));
}

}  // namespace
}  // namespace kvferry::test
