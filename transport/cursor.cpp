#include "transport/cursor.hpp"

namespace kvferry {

Cursor::Cursor(const Pieces& pieces, std::span<const std::uint64_t> bases)
    : bases_(bases),
      group_(pieces.groups.data()),
      field_(pieces.fields.data()),
      pages_(pieces.pages.data()),
      spans_(pieces.spans.data()) {
  if (pieces.groups.empty()) return;
  fields_left_ = group_->fields;
  load();
}

void Cursor::next_field() {
  if (piece_.field + 1 == bases_.size()) {
    piece_.length = 0;
    return;
  }
  ++piece_.field;
  ++field_;
  entry_ = 0;
  if (--fields_left_ == 0) {
    pages_ += group_->pages;
    spans_ += group_->spans;
    fields_left_ = (++group_)->fields;
  }
  load();
}

void Cursor::skip(std::uint64_t bytes) {
  while (bytes > 0 && !done()) bytes -= next(bytes).length;
}

}  // namespace kvferry
