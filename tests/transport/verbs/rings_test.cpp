// The staging rings beneath a link, on the fake library.
#include "transport/verbs/rings.hpp"

#include "common/bytes.hpp"
#include "common/catch.hpp"
#include "rig.hpp"
#include "transport/verbs/lane.hpp"

namespace kvferry::test {
namespace {

using verbs::Rings;

struct Staged {
  Staged() { REQUIRE(near->open_outgoing(far->open_incoming().value())); }

  std::size_t write(std::span<const std::byte> head) {
    Cursor nothing;
    const std::size_t written = writer->write(head, nothing, 0, {});
    rig.settle();
    return written;
  }

  FakeVerbs fake;
  RingBudget budget = 2 * Rings::ring_bytes;
  Rig rig{&fake, {.bytes = kib}};
  std::shared_ptr<Staging> near = rig.near.lane->staging(budget);
  std::shared_ptr<Staging> far = rig.far.lane->staging(budget);
  std::unique_ptr<Pipe> writer = near->make_pipe([] { return false; });
  std::unique_ptr<Pipe> reader = far->make_pipe([] { return false; });
  Bytes bytes = Bytes(100);
};

TEST_CASE_METHOD(Staged, "a slot is written again only once it has been read and returned") {
  for (std::size_t slot = 0; slot < Rings::slots; ++slot) {
    fill(bytes, slot);
    REQUIRE(write(bytes) == bytes.size());
  }
  for (std::size_t slot = 0; slot < 5 * Rings::slots; ++slot) {
    REQUIRE(write(bytes) == 0);
    REQUIRE(reader->read(bytes) == bytes.size());
    REQUIRE(holds(bytes, slot));
    reader->arm(false);
    rig.settle();
    fill(bytes, slot + Rings::slots);
    REQUIRE(write(bytes) == bytes.size());
  }
}

TEST_CASE_METHOD(Staged, "a ring with unread bytes is not given back") {
  write(bytes);
  writer->rest();
  CHECK(near->has_outgoing());
  CHECK(thrown_by([&] { far->close_incoming(); }).status == Status::mismatch);

  reader->read(bytes);
  reader->arm(false);
  rig.settle();
  writer->rest();
  far->close_incoming();
  CHECK(budget == 2 * Rings::ring_bytes);
}

TEST_CASE_METHOD(Staged, "rings are freed only after their queue pair has drained") {
  fake.hold();
  write(bytes);
  fake.faults().never_flush = true;
  rig.near.lane->close();
  rig.settle();
  CHECK(budget == 0);
  CHECK(write(bytes) == 0);

  fake.faults().never_flush = false;
  fake.release();
  rig.settle();
  CHECK(rig.near.host->heard().closed == std::vector{true});
  CHECK(budget == Rings::ring_bytes);
}

TEST_CASE("an immediate that the ring does not allow is refused") {
  constexpr std::uint32_t one_credit = (1U << 31U) + 1;
  const FakeVerbs fake;
  RingBudget budget = Rings::ring_bytes;
  Rig rig(&fake, {.bytes = kib});
  const auto staging = rig.near.lane->staging(budget);
  const auto pipe = staging->make_pipe([] { return false; });
  using Immediates = std::vector<std::uint32_t>;
  const auto [has_ring, immediates] = GENERATE_COPY(
      std::pair(false, Immediates{1}), std::pair(true, Immediates{0}),
      std::pair(true, Immediates{one_credit}), std::pair(true, Immediates{Rings::slot_bytes + 1}),
      std::pair(true, Immediates(Rings::slots + 1, 1)));
  if (has_ring) staging->open_incoming();
  for (const std::uint32_t immediate : immediates) {
    REQUIRE(rig.near.host->heard().failures.empty());
    fake.send_immediate(verbs::decode_endpoint(rig.near.lane->address()).staging->number, immediate);
    rig.settle();
  }
  CHECK(rig.near.host->heard().failures.at(0).status == Status::mismatch);
}

}  // namespace
}  // namespace kvferry::test
