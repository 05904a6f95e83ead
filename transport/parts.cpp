#include "transport/parts.hpp"

#include <algorithm>

#include "transport/extent.hpp"

namespace kvferry {
namespace {

template <class T>
void append(std::vector<T>& to, const std::vector<T>& from, std::size_t first, std::size_t count) {
  to.insert(to.end(), from.data() + first, from.data() + first + count);
}

}  // namespace

const Pieces& Parts::next() {
  if (whole_->spans.size() <= max_spans) return *whole_;
  part_.groups.clear();
  part_.fields.clear();
  part_.pages.clear();
  part_.spans.clear();
  while (group_ < whole_->groups.size() && part_.spans.size() < max_spans) {
    const Pieces::Group& group = whole_->groups[group_];
    const auto spans = std::min<std::uint32_t>(group.spans - spans_taken_, max_spans - part_.spans.size());
    part_.groups.push_back({group.fields, group.pages, spans});
    append(part_.fields, whole_->fields, field_, group.fields);
    append(part_.pages, whole_->pages, page_, group.pages);
    append(part_.spans, whole_->spans, span_, spans);
    span_ += spans;
    spans_taken_ += spans;
    if (spans_taken_ < group.spans) break;
    spans_taken_ = 0;
    field_ += group.fields;
    page_ += group.pages;
    ++group_;
  }
  return part_;
}

Pieces Parts::outline(const Pieces& whole) {
  Pieces outline;
  if (whole.spans.size() <= max_spans) return outline;
  for (const Extent& extent : measure(whole).extents) {
    outline.groups.push_back({.fields = 1, .spans = 1});
    outline.fields.push_back({.region = extent.region});
    outline.spans.push_back({extent.begin, extent.size()});
  }
  return outline;
}

}  // namespace kvferry
