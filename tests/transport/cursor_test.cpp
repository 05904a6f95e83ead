#include "transport/cursor.hpp"

#include <limits>

#include "common/bytes.hpp"
#include "common/catch.hpp"
#include "common/random_batch.hpp"
#include "transport/copy.hpp"
#include "transport/extent.hpp"

namespace kvferry::test {
namespace {

constexpr std::uint64_t most = std::numeric_limits<std::uint64_t>::max();
const LocalRegion ours{1, RandomBatch::region_bytes};
const RemoteRegion theirs{2, RandomBatch::region_bytes};

std::vector<std::uint64_t> bases_in(const Bytes& memory, const Pieces& pieces) {
  return std::vector<std::uint64_t>(pieces.fields.size(), reinterpret_cast<std::uint64_t>(memory.data()));
}

TEST_CASE("every way of copying a batch moves exactly its pieces") {
  Bytes source(ours.size);
  fill(source, 1);
  for (unsigned seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    const RandomBatch random(seed, ours, theirs);
    Bytes expected(theirs.size);
    wipe(expected);
    Bytes packed_copy = expected;
    Bytes direct_copy = expected;
    std::uint64_t total = 0;
    for (const Copy& piece : random.copies) {
      std::memcpy(expected.data() + piece.remote_offset, source.data() + piece.local_offset, piece.length);
      total += piece.length;
    }
    const Pieces& from = random.batch.local();
    const Pieces& to = random.batch.remote();
    REQUIRE(measure(from).bytes == total);
    REQUIRE(measure(to).bytes == total);

    const auto from_bases = bases_in(source, from);
    const auto packed_bases = bases_in(packed_copy, to);
    const auto direct_bases = bases_in(direct_copy, to);
    const Stores stores = seed % 2 == 0 ? Stores::cached : Stores::streaming;
    Cursor reading(from, from_bases);
    Cursor writing(to, packed_bases);
    PairCursor both(reading, Cursor(to, direct_bases));
    Bytes buffer(97 + seed * 331);
    for (std::uint64_t left = total; left > 0;) {
      const auto part = std::span(buffer).first(std::min<std::uint64_t>(left, buffer.size()));
      gather(reading, part);
      scatter(part, writing, stores);
      copy(both, buffer.size(), stores);
      left -= part.size();
    }
    REQUIRE((reading.done() && writing.done() && both.done()));
    REQUIRE(same(packed_copy, expected));
    REQUIRE(same(direct_copy, expected));
  }
}

TEST_CASE("neighbours merge, but not across regions") {
  const std::vector<std::uint32_t> pages = {4, 5, 6, 9};
  const PageField field{
      .local = ours, .remote = theirs, .local_stride = 100, .remote_stride = 100, .length = 100};
  Batch batch;
  batch.add_pages(pages, pages, {&field, 1}).add({7, 2000}, theirs, {1000, 1000, 50});
  const std::vector<std::uint64_t> bases = {0, 0};

  Cursor local(batch.local(), bases);
  CHECK(local.next(most).length == 300);
  CHECK(local.next(most).length == 100);
  CHECK(local.next(most).field == 1);
  Cursor remote(batch.remote(), bases);
  remote.skip(300);
  CHECK(remote.next(most).length == 150);
  CHECK(remote.next(most).length == 0);
}

TEST_CASE("a batch's size follows its page lists, not its pieces") {
  const std::vector<std::uint32_t> pages(512, 3);
  const std::vector<PageField> fields(
      160, {.local = ours, .remote = theirs, .length = 256, .outer = {16, 512, 256}});
  Batch batch;
  batch.add_pages(pages, pages, fields);
  CHECK(measure(batch.local()).pieces == 1'310'720);
  CHECK(batch.local().pages.size() + batch.local().fields.size() == 672);
  CHECK(thrown_by([&] { batch.add_pages(pages, {}, fields); }).status == Status::invalid_argument);
}

TEST_CASE("a side that wraps or does not add up is refused") {
  Pieces pieces{.groups = {{.fields = 1, .pages = 1}}, .fields = {{.length = 8}}, .pages = {2}};
  REQUIRE(measure(pieces).bytes == 8);
  SECTION("offset") { pieces.fields[0].offset = most - 7; }
  SECTION("page stride") { pieces.fields[0].page_stride = most / 2 + 1; }
  SECTION("repeat") { pieces.fields[0] = {.length = 8, .outer_stride = most / 2 + 1, .outer_count = 3}; }
  SECTION("total") { pieces.fields[0] = {.length = most / 2 + 1, .inner_count = 2}; }
  SECTION("empty piece") { pieces.fields[0].length = 0; }
  SECTION("missing page") { pieces.groups[0].pages = 2; }
  SECTION("spare field") { pieces.fields.push_back({}); }
  SECTION("span") { pieces = {.groups = {{.fields = 1, .spans = 1}}, .fields = {{}}, .spans = {{most, 2}}}; }
  CHECK(thrown_by([&] { measure(pieces); }).status == Status::out_of_bounds);
}

}  // namespace
}  // namespace kvferry::test
