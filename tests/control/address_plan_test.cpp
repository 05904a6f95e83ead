#include "control/address_plan.hpp"

#include <numeric>
#include <random>

#include "common/catch.hpp"

namespace kvferry::test {
namespace {

using namespace control;
using Numbers = std::vector<std::uint64_t>;

// A region's id is its address.
constexpr std::uint64_t region_bytes = std::uint64_t{1} << 40U;
constexpr std::uint64_t first_region = region_bytes + 3;

struct Lists {
  void add(std::uint64_t from, std::uint64_t to, std::uint64_t length) {
    local.push_back(from);
    remote.push_back(to);
    lengths.push_back(length);
  }

  Numbers local;
  Numbers remote;
  Numbers lengths;
};

struct Ranges {
  Ranges() {
    for (std::uint64_t address = first_region; address < 4 * region_bytes; address += region_bytes)
      ranges.add({address, region_bytes, address});
  }
  [[nodiscard]] Batch plan(const Lists& lists) const {
    return plan_addresses({ranges, ranges}, AddressLists{lists.local, lists.remote, lists.lengths});
  }

  AddressRanges ranges;
};

void add_bytes(Numbers& bytes, std::uint64_t address, std::uint64_t length) {
  bytes.resize(bytes.size() + length);
  std::iota(bytes.end() - static_cast<long>(length), bytes.end(), address);
}

Numbers bytes_of(const Pieces& pieces) {
  Numbers bytes;
  auto field = pieces.fields.begin();
  std::span pages = pieces.pages;
  std::span spans = pieces.spans;
  for (const Pieces::Group& group : pieces.groups) {
    for (const Pieces::Span& span : spans.first(group.spans))
      add_bytes(bytes, field->region + span.offset, span.length);
    for (const auto end = field + group.fields; field != end; ++field) {
      for (const std::uint32_t page : pages.first(group.pages)) {
        for (std::uint32_t i = 0; i < field->inner_count; ++i)
          add_bytes(bytes, field->region + field->offset_of(page, 0, i), field->length);
      }
    }
    pages = pages.subspan(group.pages);
    spans = spans.subspan(group.spans);
  }
  return bytes;
}

using Moves = std::vector<std::pair<std::uint64_t, std::uint64_t>>;

Moves paired(const Numbers& local, const Numbers& remote) {
  Moves moves;
  for (std::size_t i = 0; i < local.size(); ++i) moves.emplace_back(local[i], remote.at(i));
  std::ranges::sort(moves);
  return moves;
}

bool moves_just(const Batch& batch, const Lists& lists) {
  Numbers local;
  Numbers remote;
  for (std::size_t i = 0; i < lists.lengths.size(); ++i) {
    add_bytes(local, lists.local[i], lists.lengths[i]);
    add_bytes(remote, lists.remote[i], lists.lengths[i]);
  }
  return paired(bytes_of(batch.local()), bytes_of(batch.remote())) == paired(local, remote);
}

TEST_CASE_METHOD(Ranges, "any list of addresses keeps its meaning, whatever strides are found in it") {
  for (unsigned seed = 0; seed < 300; ++seed) {
    std::mt19937_64 random(seed);
    const auto below = [&](std::uint64_t limit) { return random() % limit; };
    Lists lists;
    for (std::uint64_t pattern = below(5); pattern > 0; --pattern) {
      const std::uint64_t length = below(4);
      const std::uint64_t repeats = 1 + below(9);
      const std::uint64_t spread = std::uint64_t{1} << below(38);
      const std::uint64_t bases[] = {first_region + below(3) * region_bytes + 999, first_region + 999};
      const std::uint64_t strides[] = {length + below(3), below(6) - 1};
      for (std::uint64_t page = below(12); page > 0; --page) {
        const std::uint64_t starts[] = {bases[0] + below(spread), bases[1] + below(64) * 8};
        for (std::uint64_t i = 0, count = repeats - (below(9) == 0 ? 1 : 0); i < count; ++i)
          lists.add(starts[0] + i * strides[0], starts[1] + i * strides[1], length);
      }
    }
    CAPTURE(seed);
    REQUIRE(moves_just(plan(lists), lists));
  }
}

TEST_CASE_METHOD(Ranges, "a token's head slices cost what their pages do, and neighbours become one piece") {
  const std::uint64_t source_stride = GENERATE(256, 2048);
  Lists lists;
  for (std::uint64_t token = 0; token < 8192; ++token) {
    const std::uint64_t page = token / 16;
    lists.add(first_region + (page * 7 % 512 * 16 + token % 16) * source_stride,
              first_region + (page * 11 % 512 * 16 + token % 16) * 256, 256);
  }
  const Pieces pieces = plan(lists).local();
  CHECK(pieces.spans.empty());
  CHECK(pieces.pages.size() == 512);
  CHECK(pieces.fields.at(0).length == (source_stride == 256 ? 4096 : 256));
}

TEST_CASE_METHOD(Ranges, "pages may lie in several ranges, or too far apart to be numbered") {
  const std::int64_t stride = GENERATE(1, 1024);
  const std::int64_t last =
      GENERATE(std::int64_t{9}, std::int64_t{1} << 31U, std::int64_t{1} << 33U) / stride;
  const std::int64_t far = GENERATE(std::int64_t{0}, std::int64_t{region_bytes});
  const std::vector<std::int64_t> sources = {last + 5, 5, 7 + far / stride};
  const std::vector<std::int64_t> destinations = {2, 0, 1};
  const std::vector<std::int64_t> field = {static_cast<std::int64_t>(first_region) - 5 * stride, stride,
                                           first_region, 8, 3};
  Lists lists;
  for (std::size_t i = 0; i < 3; ++i)
    lists.add(field[0] + sources[i] * stride, field[2] + destinations[i] * 8, 3);
  const AddressPages pages{sources, destinations, field};
  CHECK(checked_bytes(pages) == 9);
  CHECK(moves_just(plan_addresses({ranges, ranges}, pages), lists));
  std::swap(lists.local, lists.remote);
  CHECK(
      moves_just(plan_addresses({ranges, ranges}, AddressPages{sources, destinations, field, true}), lists));
}

TEST_CASE_METHOD(Ranges, "only a piece that the peer lacks is worth asking the peer about") {
  const std::uint64_t outside =
      GENERATE(std::uint64_t{0}, first_region - 1, first_region + region_bytes - 1, ~std::uint64_t{0});
  CHECK(thrown_by([&] { return plan({{outside}, {first_region}, {2}}); }).status == Status::invalid_argument);
  CHECK(thrown_by([&] { return plan({{first_region}, {outside}, {2}}); }).status == Status::out_of_bounds);
}

}  // namespace
}  // namespace kvferry::test
