// Copies along cursors, on the CPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "transport/cursor.hpp"

namespace kvferry {

/// Streaming stores bypass the cache. They save reading the destination first, but whoever uses it next has
/// to fetch it from memory.
enum class Stores : std::uint8_t { cached, streaming };

/// The better kind for the destination of a transfer of this size.
Stores stores_for(std::uint64_t transfer_bytes);

/// The cursor must have at least as many bytes left as the buffer holds.
void gather(Cursor& from, std::span<std::byte> to);
void scatter(std::span<const std::byte> from, Cursor& to, Stores stores);
/// From the first side to the second, up to `limit` bytes.
void copy(PairCursor& sides, std::uint64_t limit, Stores stores);

}  // namespace kvferry
