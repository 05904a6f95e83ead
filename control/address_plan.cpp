#include "control/address_plan.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <vector>

#include "control/require.hpp"

namespace kvferry::control {
namespace {

// Shorter patterns cost more to describe than their pieces do.
constexpr std::size_t min_repeats = 4;
constexpr std::size_t min_strided_pieces = 16;
constexpr std::uint64_t max_page = std::numeric_limits<std::uint32_t>::max();

struct RangePair {
  AddressRange local;
  AddressRange remote;

  [[nodiscard]] LocalRegion local_region() const { return {local.region, local.size}; }
  [[nodiscard]] RemoteRegion remote_region() const { return {remote.region, remote.size}; }
};

RangePair ranges_of(const AddressSides& sides, const AddressLists& pieces, std::size_t i) {
  const AddressRange* const local = sides.local.find(pieces.local[i], pieces.lengths[i]);
  require(local != nullptr, "the {} bytes at {:#x} are not within one range that is registered here",
          pieces.lengths[i], pieces.local[i]);
  const AddressRange* const remote = sides.remote.find(pieces.remote[i], pieces.lengths[i]);
  if (remote != nullptr) return {*local, *remote};
  throw Error(Status::out_of_bounds,
              fmt::format("the {} bytes at {:#x} are not within one range that the peer has registered",
                          pieces.lengths[i], pieces.remote[i]));
}

/// Addresses as page numbers, from the lowest and at the widest stride that they all keep.
struct Grid {
  Grid(std::span<const std::uint64_t> addresses, std::size_t step) : start(addresses[0]) {
    std::uint64_t highest = start;
    std::uint64_t differences = std::uint64_t{1} << 30U;
    for (std::size_t i = 0; i < addresses.size(); i += step) {
      start = std::min(start, addresses[i]);
      highest = std::max(highest, addresses[i]);
      differences |= addresses[i] ^ addresses[0];
    }
    const int shift = std::countr_zero(differences);
    stride = std::uint64_t{1} << shift;
    if ((highest - start) >> shift > max_page) return;
    pages.reserve(addresses.size() / step);
    for (std::size_t i = 0; i < addresses.size(); i += step)
      pages.push_back(static_cast<std::uint32_t>((addresses[i] - start) >> shift));
  }

  std::uint64_t start;
  std::uint64_t stride = 0;
  std::vector<std::uint32_t> pages;  // Empty if they lie too far apart.
};

/// Pieces that all lie in one pair of ranges.
class Segment {
 public:
  Segment(Batch& batch, const RangePair& ranges, const AddressLists& pieces)
      : batch_(batch), ranges_(ranges), pieces_(pieces) {}

  void add(std::size_t first, std::size_t end) {
    std::size_t plain = first;
    for (std::size_t at = first; at < end;) {
      const std::size_t repeats = run_at(at, end, at);
      if (repeats < min_repeats) {
        ++at;
        continue;
      }
      std::size_t stop = at + repeats;
      while (stop + repeats <= end && run_at(stop, stop + repeats, at) == repeats) stop += repeats;
      if (stop - at >= min_strided_pieces && add_strided(at, stop, repeats)) {
        add_plain(plain, at);
        plain = stop;
      }
      at = stop;
    }
    add_plain(plain, end);
  }

 private:
  // How many pieces from `first` on have the length of piece `model`, and its distances to the next one.
  [[nodiscard]] std::size_t run_at(std::size_t first, std::size_t end, std::size_t model) const {
    const auto& [local, remote, lengths] = pieces_;
    if (first + 1 == end || lengths[first] != lengths[model] || local[model + 1] < local[model] ||
        remote[model + 1] < remote[model]) {
      return 1;
    }
    std::size_t next = first + 1;
    while (next < end && lengths[next] == lengths[model] &&
           local[next] - local[next - 1] == local[model + 1] - local[model] &&
           remote[next] - remote[next - 1] == remote[model + 1] - remote[model]) {
      ++next;
    }
    return next - first;
  }

  // Each `repeats` pieces become one page.
  bool add_strided(std::size_t first, std::size_t end, std::size_t repeats) {
    const Grid local(pieces_.local.subspan(first, end - first), repeats);
    const Grid remote(pieces_.remote.subspan(first, end - first), repeats);
    if (local.pages.empty() || remote.pages.empty() || repeats > max_page) return false;
    PageField field{
        .local = ranges_.local_region(),
        .remote = ranges_.remote_region(),
        .local_offset = local.start - ranges_.local.address,
        .remote_offset = remote.start - ranges_.remote.address,
        .local_stride = local.stride,
        .remote_stride = remote.stride,
        .length = pieces_.lengths[first],
        .inner = {static_cast<std::uint32_t>(repeats), pieces_.local[first + 1] - pieces_.local[first],
                  pieces_.remote[first + 1] - pieces_.remote[first]}};
    if (field.inner.local_stride == field.length && field.inner.remote_stride == field.length)
      field.length *= std::exchange(field.inner, {}).count;
    batch_.add_pages(local.pages, remote.pages, {&field, 1});
    return true;
  }

  void add_plain(std::size_t first, std::size_t end) {
    std::array<Copy, 256> copies;  // NOLINT(*-member-init): only what was filled is read.
    while (first < end) {
      const std::size_t count = std::min(end - first, copies.size());
      for (std::size_t i = 0; i < count; ++i, ++first) {
        copies[i] = {pieces_.local[first] - ranges_.local.address,
                     pieces_.remote[first] - ranges_.remote.address, pieces_.lengths[first]};
      }
      batch_.add(ranges_.local_region(), ranges_.remote_region(), std::span(copies).first(count));
    }
  }

  Batch& batch_;
  const RangePair& ranges_;
  const AddressLists& pieces_;
};

void add_lists(Batch& batch, const AddressSides& sides, const AddressLists& pieces) {
  const auto& [local, remote, lengths] = pieces;
  for (std::size_t first = 0, end = 0; first < lengths.size(); first = end) {
    end = first + 1;
    if (lengths[first] == 0) continue;
    const RangePair ranges = ranges_of(sides, pieces, first);
    while (end < lengths.size() && ranges.local.holds(local[end], lengths[end]) &&
           ranges.remote.holds(remote[end], lengths[end])) {
      ++end;
    }
    Segment(batch, ranges, pieces).add(first, end);
  }
}

/// One side's pages, counted from the lowest.
struct PageSide {
  PageSide(std::span<const std::int64_t> numbers, std::size_t first_value)
      : given(numbers), column(first_value) {
    const auto [least, most] = std::ranges::minmax(given);
    lowest = static_cast<std::uint64_t>(least);
    spread = static_cast<std::uint64_t>(most - least);
    pages.reserve(given.size());
    for (const std::int64_t page : given) pages.push_back(static_cast<std::uint32_t>(page - least));
  }

  [[nodiscard]] std::uint64_t stride(std::span<const std::int64_t> field) const { return field[column + 1]; }
  [[nodiscard]] std::uint64_t address(std::span<const std::int64_t> field, std::uint64_t page) const {
    return field[column] + page * stride(field);
  }
  /// Null unless one range holds every page.
  [[nodiscard]] const AddressRange* range(const AddressRanges& ranges,
                                          std::span<const std::int64_t> field) const {
    return spread > max_page ? nullptr
                             : ranges.find(address(field, lowest), spread * stride(field) + field.back());
  }
  [[nodiscard]] std::vector<std::uint64_t> addresses(std::span<const std::int64_t> field) const {
    std::vector<std::uint64_t> all(given.size());
    std::ranges::transform(given, all.begin(), [&](std::int64_t page) { return address(field, page); });
    return all;
  }

  std::span<const std::int64_t> given;
  std::size_t column;  // Of its base within a field. Its stride follows.
  std::uint64_t lowest = 0;
  std::uint64_t spread = 0;
  std::vector<std::uint32_t> pages;
};

std::uint64_t saturating_add(std::uint64_t a, std::uint64_t b) { return a + std::min(b, ~a); }

}  // namespace

const AddressRange* AddressRanges::find(std::uint64_t start, std::uint64_t length) const {
  const auto after = by_address_.upper_bound(start);
  if (after == by_address_.begin()) return nullptr;
  const AddressRange& range = std::prev(after)->second;
  return range.holds(start, length) ? &range : nullptr;
}

const AddressRange* AddressRanges::find_overlap(std::uint64_t start, std::uint64_t length) const {
  const auto after = by_address_.upper_bound(start);
  return after != by_address_.end() && after->first - start < length ? &after->second : find(start, 1);
}

std::uint64_t checked_bytes(const AddressLists& pieces) {
  const auto& [local, remote, lengths] = pieces;
  require(local.size() == lengths.size() && remote.size() == lengths.size(),
          "there are {} local addresses, {} remote ones and {} lengths", local.size(), remote.size(),
          lengths.size());
  std::uint64_t bytes = 0;
  for (const std::uint64_t length : lengths) bytes = saturating_add(bytes, length);
  return bytes;
}

std::uint64_t checked_bytes(const AddressPages& pieces) {
  constexpr std::size_t width = AddressPages::values_per_field;
  require(pieces.first_pages.size() == pieces.second_pages.size(),
          "there are {} pages on one side and {} on the other", pieces.first_pages.size(),
          pieces.second_pages.size());
  require(pieces.fields.size() % width == 0, "a field has {} values, and there are {}", width,
          pieces.fields.size());
  if (pieces.first_pages.empty() || pieces.fields.empty()) return 0;

  std::uint64_t bytes = 0;
  for (const auto& [pages, column] : {std::pair{pieces.first_pages, 0U}, {pieces.second_pages, 2U}}) {
    const auto [least, most] = std::ranges::minmax(pages);
    require(least >= 0, "page {} is negative", least);
    bytes = 0;
    for (std::size_t at = 0; at < pieces.fields.size(); at += width) {
      const std::int64_t base = pieces.fields[at + column];
      const std::int64_t stride = pieces.fields[at + column + 1];
      const std::int64_t length = pieces.fields[at + width - 1];
      std::int64_t end = 0;
      require(base > 0 && length > 0 && stride >= 0 && !__builtin_mul_overflow(most, stride, &end) &&
                  !__builtin_add_overflow(end, base, &end) && !__builtin_add_overflow(end, length, &end),
              "field {} (base {}, stride {}, length {}) is not memory for pages up to {}", at / width, base,
              stride, length, most);
      bytes = saturating_add(bytes, product({pages.size(), static_cast<std::uint64_t>(length)}));
    }
  }
  return bytes;
}

Batch plan_addresses(const AddressSides& sides, const AddressLists& pieces) {
  Batch batch;
  add_lists(batch, sides, pieces);
  return batch;
}

Batch plan_addresses(const AddressSides& sides, const AddressPages& pieces) {
  PageSide local(pieces.first_pages, 0);
  PageSide remote(pieces.second_pages, 2);
  if (pieces.peer_first) std::swap(local, remote);
  Batch batch;
  std::vector<PageField> fields;
  for (auto rest = pieces.fields; !rest.empty(); rest = rest.subspan(AddressPages::values_per_field)) {
    const auto field = rest.first(AddressPages::values_per_field);
    const auto length = static_cast<std::uint64_t>(field.back());
    const AddressRange* const ours = local.range(sides.local, field);
    const AddressRange* const theirs = remote.range(sides.remote, field);
    if (ours == nullptr || theirs == nullptr) {  // The pool may be registered in parts.
      add_lists(batch, sides,
                {local.addresses(field), remote.addresses(field), std::vector(local.pages.size(), length)});
      continue;
    }
    const RangePair ranges{*ours, *theirs};
    fields.push_back({ranges.local_region(), ranges.remote_region(),
                      local.address(field, local.lowest) - ours->address,
                      remote.address(field, remote.lowest) - theirs->address, local.stride(field),
                      remote.stride(field), length});
  }
  batch.add_pages(local.pages, remote.pages, fields);
  return batch;
}

}  // namespace kvferry::control
