#include "transport/cuda/table.hpp"

#include <algorithm>
#include <bit>

namespace kvferry::cuda {
namespace {

using kernel::PagedField;
using kernel::Segment;

// Where each array starts, in bytes. The paged fields come first.
struct Sections {
  explicit Sections(const Pieces& pieces) {
    std::size_t paged_fields = 0;
    for (const Pieces::Group& group : pieces.groups) paged_fields += group.spans == 0 ? group.fields : 0;
    segment_count = paged_fields + pieces.spans.size();
    segments = paged_fields * sizeof(PagedField);
    pages = segments + (segment_count + 1) * sizeof(Segment);
    buckets = pages + pieces.pages.size() * sizeof(std::uint32_t);
  }

  std::size_t segment_count = 0;
  std::size_t segments = 0;
  std::size_t pages = 0;
  std::size_t buckets = 0;
};

// Returns the side's bytes.
std::uint64_t write_segments(const Pieces& pieces, std::span<const std::uint64_t> bases, const Sections& at,
                             std::byte* out, std::uint64_t destination) {
  auto* const paged = reinterpret_cast<PagedField*>(out);
  auto* segment = reinterpret_cast<Segment*>(out + at.segments);
  std::size_t paged_count = 0;
  std::size_t field_index = 0;
  std::span<const Pieces::Span> spans = pieces.spans;
  std::uint64_t pages = destination + at.pages;
  std::uint64_t position = 0;
  for (const Pieces::Group& group : pieces.groups) {
    if (group.spans > 0) {
      const std::uint64_t base = bases[field_index++];
      for (const Pieces::Span& span : spans.first(group.spans)) {
        *segment++ = {position, base + span.offset};
        position += span.length;
      }
      spans = spans.subspan(group.spans);
      continue;
    }
    for (const std::size_t end = field_index + group.fields; field_index < end; ++field_index) {
      const Pieces::Field& field = pieces.fields[field_index];
      *segment++ = {position, Segment::paged + destination + paged_count * sizeof(PagedField)};
      paged[paged_count++] = {field,
                              bases[field_index],
                              pages,
                              kernel::reciprocal_of(field.length),
                              kernel::reciprocal_of(field.inner_count),
                              kernel::reciprocal_of(field.outer_count)};
      position += field.length * field.inner_count * field.outer_count * group.pages;
    }
    pages += group.pages * sizeof(std::uint32_t);
  }
  *segment = {position, 0};
  return position;
}

}  // namespace

std::size_t table_capacity(const Pieces& pieces) {
  const Sections at(pieces);
  return at.buckets + (2 * at.segment_count + 1) * sizeof(std::uint32_t);
}

Table write_table(const Pieces& pieces, std::span<const std::uint64_t> bases, std::byte* out,
                  std::uint64_t destination) {
  const Sections at(pieces);
  if (at.segment_count == 0) return {};
  const std::uint64_t bytes = write_segments(pieces, bases, at, out, destination);
  std::ranges::copy(pieces.pages, reinterpret_cast<std::uint32_t*>(out + at.pages));

  // A bucket is over half as long as the mean segment, so there are at most two for each.
  const std::uint64_t shift = std::bit_width(bytes / at.segment_count) - 1;
  const std::uint64_t bucket_count = ((bytes - 1) >> shift) + 1;
  const auto* const segments = reinterpret_cast<const Segment*>(out + at.segments);
  auto* const buckets = reinterpret_cast<std::uint32_t*>(out + at.buckets);
  std::uint32_t segment = 0;
  for (std::uint64_t bucket = 0; bucket < bucket_count; ++bucket) {
    while (segments[segment + 1].begin <= bucket << shift) ++segment;
    buckets[bucket] = segment;
  }
  buckets[bucket_count] = static_cast<std::uint32_t>(at.segment_count - 1);
  return {.side = {destination + at.segments, destination + at.buckets, shift},
          .bytes = bytes,
          .size = at.buckets + (bucket_count + 1) * sizeof(std::uint32_t)};
}

}  // namespace kvferry::cuda
