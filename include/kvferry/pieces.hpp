// One side of a batch, in the compact form that crosses the wire. Threads: plain values.
#pragma once

#include <cstdint>
#include <vector>

#include "kvferry/region.hpp"

namespace kvferry {

/// Where the pieces of a batch lie on one side. Both sides of a batch have the same shape (groups, counts
/// and lengths) and differ only in regions, offsets, strides and page numbers.
///
/// Pieces are ordered by group, then field, page, outer repeat and inner repeat.
struct Pieces {
  /// Takes the next `fields` fields and either the next `pages` pages or the next `spans` spans. A group of
  /// spans has one field, which only names their region.
  struct Group {
    std::uint32_t fields = 0;
    std::uint32_t pages = 0;
    std::uint32_t spans = 0;
  };

  struct Field {
    RegionId region = 0;
    std::uint64_t offset = 0;
    std::uint64_t length = 0;
    std::uint64_t page_stride = 0;
    std::uint64_t outer_stride = 0;
    std::uint64_t inner_stride = 0;
    std::uint32_t outer_count = 1;
    std::uint32_t inner_count = 1;

    [[nodiscard]] constexpr std::uint64_t offset_of(std::uint64_t page, std::uint64_t outer,
                                                    std::uint64_t inner) const {
      return offset + page * page_stride + outer * outer_stride + inner * inner_stride;
    }
  };

  struct Span {
    std::uint64_t offset = 0;
    std::uint64_t length = 0;
  };

  std::vector<Group> groups{};
  std::vector<Field> fields{};
  std::vector<std::uint32_t> pages{};
  std::vector<Span> spans{};
};

}  // namespace kvferry
