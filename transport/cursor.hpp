// The one walk over a batch's pieces, shared by every transport.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kvferry/pieces.hpp"

namespace kvferry {

/// Contiguous bytes within one region.
struct Run {
  std::uint64_t address = 0;
  std::uint64_t length = 0;
  std::uint32_t field = 0;  ///< A field that names the region.

  [[nodiscard]] std::byte* data() const {
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  }
};

/// Turns one side of a batch into runs, merging neighbours. Copying a cursor saves its place.
class Cursor {
 public:
  Cursor() = default;
  /// `pieces` has passed measure(). `bases` holds the address of each field's region. Both must outlive this.
  Cursor(const Pieces& pieces, std::span<const std::uint64_t> bases);

  /// The next run, of at most `limit` bytes. Its length is 0 at the end.
  Run next(std::uint64_t limit) {
    Run run{piece_.address, 0, piece_.field};
    const Pieces::Field* const first = field_;
    while (piece_.length > 0) {
      const std::uint64_t taken = std::min(piece_.length, limit - run.length);
      run.length += taken;
      if (taken < piece_.length) {
        piece_.address += taken;
        piece_.length -= taken;
        break;
      }
      advance();
      if (piece_.address != run.address + run.length || field_->region != first->region) break;
    }
    return run;
  }

  void skip(std::uint64_t bytes);
  [[nodiscard]] bool done() const { return piece_.length == 0; }

 private:
  void advance() {
    if (group_->spans > 0) {
      if (++entry_ == group_->spans) return next_field();
    } else if (++inner_ == field_->inner_count) {
      inner_ = 0;
      if (++outer_ == field_->outer_count) {
        outer_ = 0;
        if (++entry_ == group_->pages) return next_field();
      }
    }
    load();
  }
  void load() {
    const std::uint64_t base = bases_[piece_.field];
    if (group_->spans > 0) {
      piece_.address = base + spans_[entry_].offset;
      piece_.length = spans_[entry_].length;
    } else {
      piece_.address = base + field_->offset_of(pages_[entry_], outer_, inner_);
      piece_.length = field_->length;
    }
  }
  void next_field();

  std::span<const std::uint64_t> bases_;
  const Pieces::Group* group_ = nullptr;
  const Pieces::Field* field_ = nullptr;
  const std::uint32_t* pages_ = nullptr;  // The group's first.
  const Pieces::Span* spans_ = nullptr;   // The group's first.
  std::uint32_t fields_left_ = 0;         // In the group, with the current one.
  std::uint32_t entry_ = 0;               // The page or span, within the group.
  std::uint32_t outer_ = 0;
  std::uint32_t inner_ = 0;
  Run piece_;  // What is left of the current piece.
};

/// Bytes that are contiguous on both sides.
struct RunPair {
  Run first;
  Run second;
};

/// Walks two sides of equal size together.
class PairCursor {
 public:
  PairCursor() = default;
  PairCursor(const Cursor& first, const Cursor& second) : first_(first), second_(second) {}

  /// The next pair, of at most `limit` bytes. Its lengths are 0 at the end.
  RunPair next(std::uint64_t limit) {
    if (rest_.length == 0) rest_ = first_.next(limit);
    RunPair pair{rest_, second_.next(std::min(rest_.length, limit))};
    pair.first.length = pair.second.length;
    rest_.address += pair.second.length;
    rest_.length -= pair.second.length;
    return pair;
  }

  [[nodiscard]] bool done() const { return second_.done(); }

 private:
  Cursor first_;
  Cursor second_;
  Run rest_;  // Taken from the first side and not yet paired.
};

}  // namespace kvferry
