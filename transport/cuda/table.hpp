// One side of a batch as the kernel reads it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kvferry/pieces.hpp"
#include "transport/cuda/kernel.hpp"

namespace kvferry::cuda {

struct Table {
  kernel::Side side{};
  std::uint64_t bytes = 0;  ///< That the pieces hold together.
  std::size_t size = 0;     ///< Of the table itself.
};

/// Room enough for write_table(). It follows the page lists and spans, not the pieces.
std::size_t table_capacity(const Pieces& pieces);

/// Writes into `out` a table that works once it is copied to `destination`. Both are aligned to 16 bytes.
/// `pieces` and `bases` are as for Cursor.
Table write_table(const Pieces& pieces, std::span<const std::uint64_t> bases, std::byte* out,
                  std::uint64_t destination);

}  // namespace kvferry::cuda
