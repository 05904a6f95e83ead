#include "transport/extent.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <span>

#include "kvferry/outcome.hpp"

namespace kvferry {
namespace {

[[noreturn]] void throw_wraps() { throw Error(Status::out_of_bounds, "an offset or length wraps past 2^64"); }

std::uint64_t plus(std::uint64_t a, std::uint64_t b) {
  if (__builtin_add_overflow(a, b, &a)) throw_wraps();
  return a;
}

std::uint64_t times(std::uint64_t a, std::uint64_t b) {
  if (__builtin_mul_overflow(a, b, &a)) throw_wraps();
  return a;
}

template <class T>
std::span<const T> take(std::span<const T>& rest, std::size_t count) {
  if (count > rest.size()) throw_malformed_batch();
  const std::span<const T> taken = rest.first(count);
  rest = rest.subspan(count);
  return taken;
}

void add_spans(Measure& total, RegionId region, std::span<const Pieces::Span> spans) {
  Extent extent{region, std::numeric_limits<std::uint64_t>::max(), 0};
  std::uint64_t bytes = total.bytes;
  for (const Pieces::Span& span : spans) {
    if (span.length == 0) throw_malformed_batch();
    extent.begin = std::min(extent.begin, span.offset);
    extent.end = std::max(extent.end, plus(span.offset, span.length));
    bytes = plus(bytes, span.length);
  }
  total.bytes = bytes;
  total.pieces += spans.size();
  total.extents.push_back(extent);
}

void add_pages(Measure& total, std::span<const Pieces::Field> fields, std::span<const std::uint32_t> pages) {
  const auto [lowest, highest] = std::ranges::minmax(pages);
  for (const Pieces::Field& field : fields) {
    if (field.length == 0 || field.outer_count == 0 || field.inner_count == 0) throw_malformed_batch();
    const std::uint64_t repeats_reach = plus(times(field.outer_count - 1, field.outer_stride),
                                             times(field.inner_count - 1, field.inner_stride));
    const std::uint64_t last = plus(plus(field.offset, times(highest, field.page_stride)), repeats_reach);
    const std::uint64_t pieces = times(pages.size(), times(field.outer_count, field.inner_count));
    total.bytes = plus(total.bytes, times(pieces, field.length));
    total.pieces += pieces;
    total.extents.push_back({field.region, field.offset_of(lowest, 0, 0), plus(last, field.length)});
  }
}

}  // namespace

Measure measure(const Pieces& pieces) {
  Measure total;
  total.extents.reserve(pieces.fields.size());
  std::span<const Pieces::Field> fields = pieces.fields;
  std::span<const std::uint32_t> pages = pieces.pages;
  std::span<const Pieces::Span> spans = pieces.spans;
  for (const Pieces::Group& group : pieces.groups) {
    if (group.spans > 0 && group.pages == 0 && group.fields == 1) {
      add_spans(total, take(fields, 1).front().region, take(spans, group.spans));
    } else if (group.spans == 0 && group.pages > 0 && group.fields > 0) {
      add_pages(total, take(fields, group.fields), take(pages, group.pages));
    } else {
      throw_malformed_batch();
    }
  }
  if (!fields.empty() || !pages.empty() || !spans.empty()) throw_malformed_batch();
  return total;
}

void check_within(const Extent& extent, std::uint64_t size) {
  if (extent.end <= size) return;
  throw Error(Status::out_of_bounds, fmt::format("bytes {} to {} reach past the end of a region of {} bytes",
                                                 extent.begin, extent.end, size));
}

void throw_malformed_batch() { throw Error(Status::out_of_bounds, "the batch is malformed"); }

void throw_unregistered(RegionId region) {
  throw Error(Status::out_of_bounds, fmt::format("region {:#x} is not registered, or no longer", region));
}

}  // namespace kvferry
