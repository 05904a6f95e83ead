// A long list of spans crosses a pipe a part at a time, between its bytes. That bounds the target's memory,
// and lets it copy while the rest is still being described.
#pragma once

#include <cstddef>

#include "kvferry/pieces.hpp"

namespace kvferry {

class Parts {
 public:
  /// Page lists are compact already, and are never cut.
  static constexpr std::size_t max_spans = 4096;

  Parts() = default;
  /// `whole` has passed measure(). Sides of the same shape are cut alike.
  explicit Parts(const Pieces& whole) : whole_(&whole) {}

  /// Valid until the next call.
  const Pieces& next();
  /// Which of the whole's fields is the first of the next part.
  [[nodiscard]] std::size_t next_field() const { return field_; }

  /// One span for what each field reaches, so that the whole can be checked before any byte moves. Empty
  /// if there is only one part. Throws Error as measure() does.
  static Pieces outline(const Pieces& whole);

 private:
  const Pieces* whole_ = nullptr;
  Pieces part_;
  std::size_t group_ = 0;
  std::size_t field_ = 0;
  std::size_t page_ = 0;
  std::size_t span_ = 0;
  std::uint32_t spans_taken_ = 0;  // Of the current group.
};

}  // namespace kvferry
