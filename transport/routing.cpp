#include "transport/routing.hpp"

#include <limits>
#include <map>
#include <span>
#include <vector>

namespace kvferry {
namespace {

constexpr std::uint64_t any_number = std::numeric_limits<std::uint64_t>::max();

// One side of one group.
struct GroupSide {
  std::span<const Pieces::Field> fields;
  std::span<const std::uint32_t> pages;
  std::span<const Pieces::Span> spans;
};

struct Group {
  GroupSide local;
  GroupSide remote;
};

void each_group(const Pieces& local, const Pieces& remote, auto visit) {
  Pieces::Group before;
  for (const Pieces::Group& group : local.groups) {
    const auto side_of = [&](const Pieces& side) {
      return GroupSide{std::span(side.fields).subspan(before.fields, group.fields),
                       std::span(side.pages).subspan(before.pages, group.pages),
                       std::span(side.spans).subspan(before.spans, group.spans)};
    };
    visit(Group{side_of(local), side_of(remote)});
    before = {before.fields + group.fields, before.pages + group.pages, before.spans + group.spans};
  }
}

// Calls `visit(local offset, remote offset, length)` for each run of a group of spans.
void each_span_run(const Group& group, auto visit) {
  const auto ours = group.local.spans;
  const auto theirs = group.remote.spans;
  for (std::size_t first = 0, end = 0; first < ours.size(); first = end) {
    std::uint64_t length = 0;
    do {
      length += ours[end++].length;
    } while (end < ours.size() && ours[end].offset == ours[first].offset + length &&
             theirs[end].offset == theirs[first].offset + length);
    visit(ours[first].offset, theirs[first].offset, length);
  }
}

// Calls `visit(first, count)` for each stretch of pages whose numbers count up on both sides.
void each_stretch(const Group& group, auto visit) {
  const auto ours = group.local.pages;
  const auto theirs = group.remote.pages;
  for (std::size_t first = 0, end = 1; first < ours.size(); first = end++) {
    while (end < ours.size() && ours[end] == ours[end - 1] + std::uint64_t{1} &&
           theirs[end] == theirs[end - 1] + std::uint64_t{1}) {
      ++end;
    }
    visit(first, end - first);
  }
}

// Fields whose runs are small in the same stretches. Either a page holds whole runs of a field, or a whole
// stretch is one.
struct FieldClass {
  std::vector<std::size_t> fields;
  std::uint64_t bytes_a_page = 0;
  std::uint64_t runs_a_page = 0;
  std::uint64_t runs_a_stretch = 0;
};

// By the most pages that a stretch may have for their runs in it to be small.
std::map<std::uint64_t, FieldClass> classify(const Group& group, std::uint64_t threshold) {
  std::map<std::uint64_t, FieldClass> classes;
  for (std::size_t index = 0; index < group.local.fields.size(); ++index) {
    const Pieces::Field& ours = group.local.fields[index];
    const Pieces::Field& theirs = group.remote.fields[index];
    std::uint64_t run = ours.length;
    const auto absorb = [&](std::uint32_t count, std::uint64_t Pieces::Field::* stride) {
      const bool joined = count == 1 || (ours.*stride == run && theirs.*stride == run);
      if (joined) run *= count;
      return joined;
    };
    const bool spans_pages = absorb(ours.inner_count, &Pieces::Field::inner_stride) &&
                             absorb(ours.outer_count, &Pieces::Field::outer_stride) &&
                             ours.page_stride == run && theirs.page_stride == run;
    const std::uint64_t bytes = ours.length * ours.inner_count * ours.outer_count;
    FieldClass& alike = classes[spans_pages || run > threshold ? threshold / run : any_number];
    alike.fields.push_back(index);
    alike.bytes_a_page += bytes;
    (spans_pages ? alike.runs_a_stretch : alike.runs_a_page) += bytes / run;
  }
  return classes;
}

// Makes a group of the pages or spans that were added to `half` for `fields`, if there are any.
void close_group(Sides& half, Pieces::Group shape, const Group& from, std::span<const std::size_t> fields) {
  if (shape.pages == 0 && shape.spans == 0) return;
  shape.fields = static_cast<std::uint32_t>(fields.size());
  half.local.groups.push_back(shape);
  half.remote.groups.push_back(shape);
  for (const std::size_t field : fields) {
    half.local.fields.push_back(from.local.fields[field]);
    half.remote.fields.push_back(from.remote.fields[field]);
  }
}

void take_spans(Sides& half, const Group& group, auto wanted) {
  Pieces::Group shape;
  each_span_run(group, [&](std::uint64_t local, std::uint64_t remote, std::uint64_t length) {
    if (!wanted(length)) return;
    half.local.spans.push_back({local, length});
    half.remote.spans.push_back({remote, length});
    ++shape.spans;
  });
  constexpr std::size_t only_field = 0;
  close_group(half, shape, group, {&only_field, 1});
}

void take_pages(Sides& half, const Group& group, const FieldClass& alike, auto wanted) {
  Pieces::Group shape;
  each_stretch(group, [&](std::size_t first, std::size_t count) {
    if (!wanted(count)) return;
    for (std::size_t page = first; page < first + count; ++page) {
      half.local.pages.push_back(group.local.pages[page]);
      half.remote.pages.push_back(group.remote.pages[page]);
      ++shape.pages;
    }
  });
  close_group(half, shape, group, alike.fields);
}

}  // namespace

Route choose_route(const Pieces& local, const Pieces& remote, std::uint64_t threshold) {
  std::uint64_t small_runs = 0;
  std::uint64_t large_bytes = 0;
  each_group(local, remote, [&](const Group& group) {
    each_span_run(group, [&](std::uint64_t, std::uint64_t, std::uint64_t length) {
      length <= threshold ? ++small_runs : large_bytes += length;
    });
    if (group.local.pages.empty()) return;
    for (const auto& entry : classify(group, threshold)) {
      const FieldClass& alike = entry.second;
      each_stretch(group, [&](std::size_t, std::size_t pages) {
        if (pages <= entry.first) {
          small_runs += alike.runs_a_stretch + pages * alike.runs_a_page;
        } else {
          large_bytes += pages * alike.bytes_a_page;
        }
      });
    }
  });
  if (small_runs < min_packed_runs) return Route::direct;
  return large_bytes < min_direct_bytes ? Route::packed : Route::split;
}

Halves split(const Pieces& local, const Pieces& remote, std::uint64_t threshold) {
  Halves halves;
  each_group(local, remote, [&](const Group& group) {
    if (group.local.pages.empty()) {
      take_spans(halves.small, group, [&](std::uint64_t length) { return length <= threshold; });
      take_spans(halves.large, group, [&](std::uint64_t length) { return length > threshold; });
      return;
    }
    for (const auto& entry : classify(group, threshold)) {
      take_pages(halves.small, group, entry.second, [&](std::size_t pages) { return pages <= entry.first; });
      take_pages(halves.large, group, entry.second, [&](std::size_t pages) { return pages > entry.first; });
    }
  });
  return halves;
}

Halves split_by_field(const Pieces& local, const Pieces& remote,
                      const std::function<bool(std::size_t)>& chosen) {
  Halves halves;
  std::size_t field = 0;
  each_group(local, remote, [&](const Group& group) {
    FieldClass large;
    FieldClass small;
    for (std::size_t index = 0; index < group.local.fields.size(); ++index) {
      (chosen(field++) ? large : small).fields.push_back(index);
    }
    const auto all = [](std::uint64_t) { return true; };
    const auto take = [&](Sides& half, const FieldClass& its) {
      if (its.fields.empty()) return;
      group.local.pages.empty() ? take_spans(half, group, all) : take_pages(half, group, its, all);
    };
    take(halves.large, large);
    take(halves.small, small);
  });
  return halves;
}

}  // namespace kvferry
