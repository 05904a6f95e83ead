#include "control/kv_reslice.hpp"

#include <array>
#include <limits>
#include <numeric>

namespace kvferry::control {
namespace {

/// One side's pages, cut into units of the smaller page size. A unit's address is its number times a stride.
class Units {
 public:
  Units(const auto& part, const TokenPages& list, std::uint64_t unit_tokens)
      : list_(list),
        per_page_(part.page_tokens / unit_tokens),
        first_page_(list.tokens.first / part.page_tokens),
        stride_(std::max<std::uint64_t>(
            1,
            per_page_ == 1 ? part.page_stride : std::gcd(part.page_stride, unit_tokens * part.token_stride))),
        page_step_(part.page_stride / stride_),
        unit_step_(unit_tokens * part.token_stride / stride_) {}

  [[nodiscard]] std::uint64_t stride() const { return stride_; }

  [[nodiscard]] std::vector<std::uint32_t> numbers(Interval units) const {
    std::vector<std::uint32_t> numbers(units.size());
    const std::uint32_t* page = &list_.pages[units.first / per_page_ - first_page_];
    std::uint64_t within = units.first % per_page_;
    for (std::uint32_t& number : numbers) {
      const std::uint64_t wide = *page * page_step_ + within * unit_step_;
      if (wide > std::numeric_limits<std::uint32_t>::max()) {
        throw Error(Status::too_large, "the pool is too large to be cut into the other side's smaller pages");
      }
      number = static_cast<std::uint32_t>(wide);
      if (++within < per_page_) continue;
      within = 0;
      ++page;
    }
    return numbers;
  }

 private:
  const TokenPages& list_;
  std::uint64_t per_page_;
  std::uint64_t first_page_;
  std::uint64_t stride_;
  std::uint64_t page_step_;
  std::uint64_t unit_step_;
};

/// A unit's pieces: a contiguous length, repeated along axes.
struct Shape {
  std::uint64_t length = 0;
  std::array<Repeat, 3> axes{};  // Those in use come first, innermost first.
  std::size_t axis_count = 0;

  /// Folds into the length every axis that continues it on both sides.
  static Shape of(std::uint64_t length, std::array<Repeat, 3> axes) {
    std::ranges::sort(axes, {}, &Repeat::remote_stride);
    Shape shape{length};
    for (const Repeat& axis : axes) {
      if (axis.count == 1) continue;
      if (axis.local_stride == shape.length && axis.remote_stride == shape.length) {
        shape.length *= axis.count;
      } else {
        shape.axes.at(shape.axis_count++) = axis;
      }
    }
    return shape;
  }
};

// Where V follows K on both sides the two make one piece, and otherwise a field each.
void add_fields(std::vector<PageField>& fields, PageField field, std::uint64_t head, Repeat tokens,
                Repeat heads, const LayerPair& layer) {
  const auto add = [&](const KvBuffer& from, const Place& to, const Shape& shape) {
    PageField& added = fields.emplace_back(field);
    added.local = from.region;
    added.remote.id = to.region;
    added.local_offset += from.offset;
    added.remote_offset += to.offset;
    added.length = shape.length;
    added.inner = shape.axes[0];
    added.outer = shape.axes[1];
  };
  const KvLayer& from = *layer.source;
  const LayerTerms& to = *layer.destination;
  const Shape apart = Shape::of(head, {tokens, heads, Repeat()});
  if (from.v && from.v->region.id == from.k.region.id && to.v.region == to.k.region) {
    const Shape joined = Shape::of(
        head, {tokens, heads, Repeat{2, from.v->offset - from.k.offset, to.v.offset - to.k.offset}});
    if (joined.length > apart.length) return add(from.k, to.k, joined);
  }
  add(from.k, to.k, apart);
  if (from.v) add(*from.v, to.v, apart);
}

}  // namespace

void add_slice(Batch& batch, const Slice& slice, std::span<const LayerPair> layers) {
  const KvPart& from = slice.source;
  const PartTerms& to = slice.destination;
  const std::uint64_t unit = std::min(from.page_tokens, to.page_tokens);
  const Units from_units(from, slice.source_pages, unit);
  const Units to_units(to, to.list, unit);
  const Repeat heads{slice.heads, from.head_stride, to.head_stride};
  const std::uint64_t head = head_bytes(from);
  std::vector<PageField> fields;
  fields.reserve(2 * layers.size());

  for (Interval rest = slice.tokens; !rest.empty();) {
    const std::uint64_t skipped = rest.first % unit;
    const std::uint64_t used = std::min(unit - skipped, rest.size());
    const std::uint64_t count = used == unit ? rest.size() / unit : 1;
    const PageField common{
        .local_offset = skipped * from.token_stride + slice.source_head * from.head_stride,
        .remote_offset = skipped * to.token_stride + slice.destination_head * to.head_stride,
        .local_stride = from_units.stride(),
        .remote_stride = to_units.stride()};
    const Repeat tokens{static_cast<std::uint32_t>(used), from.token_stride, to.token_stride};
    fields.clear();
    for (const LayerPair& layer : layers) add_fields(fields, common, head, tokens, heads, layer);
    const Interval units{rest.first / unit, rest.first / unit + count};
    batch.add_pages(from_units.numbers(units), to_units.numbers(units), fields);
    rest.first += count * used;
  }
}

}  // namespace kvferry::control
