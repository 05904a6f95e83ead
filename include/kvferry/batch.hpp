// What to copy. Threads: build a batch on one thread; any number may then write or read with it.
#pragma once

#include <cstdint>
#include <span>

#include "kvferry/export.hpp"
#include "kvferry/pieces.hpp"
#include "kvferry/region.hpp"

namespace kvferry {

/// One contiguous copy, by offsets into two regions.
struct Copy {
  std::uint64_t local_offset = 0;
  std::uint64_t remote_offset = 0;
  std::uint64_t length = 0;
};

/// Repeats a field's piece within each page, such as once a token or once a head.
struct Repeat {
  std::uint32_t count = 1;
  std::uint64_t local_stride = 0;
  std::uint64_t remote_stride = 0;
};

/// What to copy for each pair of pages: on each side, `length` bytes at
/// offset + page x stride + i x outer stride + j x inner stride.
struct PageField {
  LocalRegion local{};
  RemoteRegion remote{};
  std::uint64_t local_offset = 0;
  std::uint64_t remote_offset = 0;
  std::uint64_t local_stride = 0;
  std::uint64_t remote_stride = 0;
  std::uint64_t length = 0;
  Repeat outer{};
  Repeat inner{};
};

/// A write copies local to remote and a read copies remote to local. A batch's size follows its page lists
/// and spans, not its pieces. Bounds are checked when it is submitted, before any byte moves.
class KVFERRY_API Batch {
 public:
  /// Copies, fields, and pages: a batch holds at most this many of them together.
  static constexpr std::size_t max_entries = std::size_t{1} << 22;

  /// These skip what is empty. They throw Error, and add nothing, past `max_entries` or for page lists of
  /// unequal length.
  Batch& add(LocalRegion local, const RemoteRegion& remote, std::span<const Copy> copies);
  Batch& add(LocalRegion local, const RemoteRegion& remote, const Copy& copy) {
    return add(local, remote, {&copy, 1});
  }
  Batch& add_pages(std::span<const std::uint32_t> local_pages, std::span<const std::uint32_t> remote_pages,
                   std::span<const PageField> fields);

  [[nodiscard]] const Pieces& local() const { return local_; }
  [[nodiscard]] const Pieces& remote() const { return remote_; }

 private:
  void check_room_for(std::size_t entries) const;

  Pieces local_;
  Pieces remote_;
};

}  // namespace kvferry
