#include "control/kv_overlap.hpp"

#include "control/require.hpp"

namespace kvferry::control {
namespace {

struct Axis {
  const char* name;
  std::uint64_t count;
  std::uint64_t stride;
};

/// How one buffer's heads are spread over its bytes.
struct Spread {
  std::uint64_t piece = 0;
  std::span<const Axis> axes;  // Outermost first. Each repeats.

  [[nodiscard]] std::uint64_t reach() const {
    std::uint64_t bytes = piece;
    for (const Axis& axis : axes) bytes += product({axis.count - 1, axis.stride});
    return bytes;
  }
  [[nodiscard]] Spread inner() const { return {piece, axes.subspan(1)}; }
};

std::vector<Axis> axes_of(const KvLayout& layout, const KvPart& part, std::uint32_t pages) {
  std::vector<Axis> axes = {
      {"page", pages, part.page_stride},
      {"token", part.page_tokens, part.token_stride},
      {"head", heads_of(part.heads, layout.tp_size, layout.tp_rank).count, part.head_stride}};
  std::erase_if(axes, [](const Axis& axis) { return axis.count == 1; });
  std::ranges::sort(axes, std::greater(), &Axis::stride);
  for (Spread spread{head_bytes(part), axes}; !spread.axes.empty(); spread = spread.inner()) {
    const Axis& axis = spread.axes.front();
    require(axis.stride >= spread.inner().reach(),
            "in part '{}', a {} spans {} bytes, more than the {} stride of {}", part.name, axis.name,
            spread.inner().reach(), axis.name, axis.stride);
  }
  return axes;
}

// `high` starts `distance` bytes after `low`. Buffers can interleave only along axes of equal stride, and
// there only the nearest step on each side can collide.
bool collide(const Spread& low, const Spread& high, std::uint64_t distance) {
  if (distance >= low.reach()) return false;
  if (low.axes.empty()) return true;
  const Axis& axis = low.axes.front();
  const bool in_step = !high.axes.empty() && high.axes.front().stride == axis.stride;
  const Spread other = in_step ? high.inner() : high;
  if (other.reach() > axis.stride) return true;
  const std::uint64_t steps = distance / axis.stride;
  const std::uint64_t rest = distance - steps * axis.stride;
  return collide(low.inner(), other, rest) ||
         (steps + 1 < axis.count && collide(other, low.inner(), axis.stride - rest));
}

struct Placed {
  RegionId region;
  std::uint64_t offset;
  std::size_t part;

  friend auto operator<=>(const Placed&, const Placed&) = default;
};

// The bytes from each page's first to its last, in order.
std::vector<Interval> page_ranges(const KvLayout& layout, const KvPart& part, const TokenPages& list,
                                  std::uint64_t offset) {
  const std::vector<Axis> axes = axes_of(layout, part, 1);
  const std::uint64_t reach = Spread{head_bytes(part), axes}.reach();
  std::vector<Interval> ranges;
  ranges.reserve(list.pages.size());
  for (const std::uint32_t page : list.pages)
    ranges.push_back({offset + page * part.page_stride, offset + page * part.page_stride + reach});
  std::ranges::sort(ranges, {}, &Interval::first);
  return ranges;
}

}  // namespace

std::set<SharedPool> check_buffers(const KvLayout& layout) {
  std::vector<std::vector<Axis>> axes;
  const auto spread_of = [&](std::size_t part) {
    return Spread{head_bytes(part_at(layout, part)), axes[part]};
  };
  std::vector<Placed> buffers;
  for (std::size_t index = 0; index < part_count(layout); ++index) {
    const KvPart& part = part_at(layout, index);
    axes.push_back(axes_of(layout, part, part.pages));
    const std::uint64_t reach = spread_of(index).reach();
    for (const KvLayer& layer : part.layers) {
      for (const std::optional<KvBuffer>& buffer : {std::optional(layer.k), layer.v}) {
        if (!buffer) continue;
        require(buffer->offset <= buffer->region.size && reach <= buffer->region.size - buffer->offset,
                "in part '{}', layer {} needs {} bytes from offset {}, but its region has {}", part.name,
                layer.layer, reach, buffer->offset, buffer->region.size);
        buffers.push_back({buffer->region.id, buffer->offset, index});
      }
    }
  }

  std::ranges::sort(buffers);
  std::set<SharedPool> pools;
  for (auto low = buffers.begin(); low != buffers.end(); ++low) {
    const Spread spread = spread_of(low->part);
    const Placed end{low->region, low->offset + spread.reach(), 0};
    for (auto high = low + 1; high != buffers.end() && *high < end; ++high) {
      if (!collide(spread, spread_of(high->part), high->offset - low->offset)) continue;
      const KvPart& first = part_at(layout, low->part);
      const KvPart& second = part_at(layout, high->part);
      require(low->part != high->part && !(first.follows_cache && second.follows_cache),
              "the buffers of part '{}' at offset {} and of part '{}' at offset {} of one region overlap",
              first.name, low->offset, second.name, high->offset);
      pools.insert({low->part, high->part, high->offset - low->offset});
    }
  }
  return pools;
}

void check_pages_apart(const KvLayout& layout, const std::set<SharedPool>& pools,
                       std::span<const TokenPages> lists) {
  for (const SharedPool& pool : pools) {
    const KvPart& first = part_at(layout, pool.first_part);
    const KvPart& second = part_at(layout, pool.second_part);
    const std::vector<Interval> taken = page_ranges(layout, first, lists[pool.first_part], 0);
    for (const Interval range : page_ranges(layout, second, lists[pool.second_part], pool.distance)) {
      const auto next = std::ranges::upper_bound(taken, range.first, {}, &Interval::end);
      require(next == taken.end() || next->first >= range.end,
              "parts '{}' and '{}' share a pool, and pages granted to them overlap", first.name, second.name);
    }
  }
}

}  // namespace kvferry::control
