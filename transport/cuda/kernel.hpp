// What one thread of the gather/scatter kernel does. Threads share nothing, so this also compiles for a CPU.
//
// `Memory` has load<T>(address) and store(address, value).
#pragma once

#include <cstdint>
#include <utility>

#include "kvferry/pieces.hpp"

#ifdef __CUDACC__
#define KVFERRY_DEVICE __device__
#else
#define KVFERRY_DEVICE
#endif

namespace kvferry::cuda::kernel {

inline constexpr const char* name = "kvferry_move";

struct alignas(16) Word {
  std::uint64_t low = 0;
  std::uint64_t high = 0;
};

// A team of neighbouring threads moves one tile, a row of words at a time.
inline constexpr unsigned team_threads = 8;
inline constexpr unsigned tile_rows = 4;
inline constexpr unsigned block_threads = 256;
inline constexpr std::uint64_t row_bytes = team_threads * sizeof(Word);
inline constexpr std::uint64_t thread_bytes = tile_rows * sizeof(Word);

/// A span, or a paged field with all its pieces. It ends where the next one begins.
struct alignas(16) Segment {
  static constexpr std::uint64_t paged = std::uint64_t{1} << 63U;

  std::uint64_t begin = 0;    ///< In the side's byte order.
  std::uint64_t address = 0;  ///< Of the span, or of a PagedField plus `paged`.
};

struct alignas(16) PagedField {
  Pieces::Field field{};
  std::uint64_t base = 0;
  std::uint64_t pages = 0;  ///< The address of its group's page numbers.
  std::uint64_t length_reciprocal = 0;
  std::uint64_t inner_reciprocal = 0;
  std::uint64_t outer_reciprocal = 0;
};

/// One end of a move: a table, or without `segments` a contiguous buffer.
struct Side {
  std::uint64_t segments = 0;
  /// Entry i is the number of the segment that holds position i << bucket_shift, so a search is short.
  std::uint64_t buckets = 0;
  std::uint64_t bucket_shift = 0;
  std::uint64_t origin = 0;  ///< Where the buffer would hold position 0.
};

struct Move {
  Side from{};
  Side to{};
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

/// An address, and how many bytes of its piece are left.
struct Place {
  std::uint64_t address = 0;
  std::uint64_t left = 0;
};

constexpr std::uint64_t reciprocal_of(std::uint64_t divisor) { return ~std::uint64_t{0} / divisor; }

/// Divides `number` in place and returns the remainder. A GPU has no instruction for it. The estimate is at
/// most one too small.
KVFERRY_DEVICE inline std::uint64_t divide(std::uint64_t& number, std::uint64_t divisor,
                                           std::uint64_t reciprocal) {
  const auto estimate = static_cast<std::uint64_t>(static_cast<__uint128_t>(number) * reciprocal >> 64U);
  const std::uint64_t rest = number - estimate * divisor;
  number = rest < divisor ? estimate : estimate + 1;
  return rest < divisor ? rest : rest - divisor;
}

template <class T, class Memory>
KVFERRY_DEVICE T element(Memory& memory, std::uint64_t array, std::uint64_t index) {
  return memory.template load<T>(array + index * sizeof(T));
}

template <class Memory>
KVFERRY_DEVICE Place locate_in_field(Memory& memory, const PagedField& paged, std::uint64_t position) {
  const Pieces::Field& field = paged.field;
  std::uint64_t index = position;
  const std::uint64_t within = divide(index, field.length, paged.length_reciprocal);
  const std::uint64_t inner =
      field.inner_count > 1 ? divide(index, field.inner_count, paged.inner_reciprocal) : 0;
  const std::uint64_t outer =
      field.outer_count > 1 ? divide(index, field.outer_count, paged.outer_reciprocal) : 0;
  const auto page = element<std::uint32_t>(memory, paged.pages, index);
  return {paged.base + field.offset_of(page, outer, inner) + within, field.length - within};
}

template <class Memory>
KVFERRY_DEVICE Place locate(Memory& memory, const Side& side, std::uint64_t position) {
  if (side.segments == 0) return {side.origin + position, ~std::uint64_t{0}};
  const std::uint64_t bucket = position >> side.bucket_shift;
  auto first = element<std::uint32_t>(memory, side.buckets, bucket);
  auto last = element<std::uint32_t>(memory, side.buckets, bucket + 1);
  while (first < last) {
    const std::uint32_t middle = last - (last - first) / 2;
    if (element<Segment>(memory, side.segments, middle).begin <= position) {
      first = middle;
    } else {
      last = middle - 1;
    }
  }
  const auto segment = element<Segment>(memory, side.segments, first);
  if (segment.address >= Segment::paged) {
    const auto paged = element<PagedField>(memory, segment.address - Segment::paged, 0);
    return locate_in_field(memory, paged, position - segment.begin);
  }
  return {segment.address + (position - segment.begin),
          element<Segment>(memory, side.segments, first + 1).begin - position};
}

/// Whether one aligned access covers the word.
KVFERRY_DEVICE inline bool is_whole(Place place) {
  return place.address % sizeof(Word) == 0 && place.left >= sizeof(Word);
}

/// Calls `visit(T{}, address, offset)` for the widest aligned integers T that cover `size` bytes.
template <class Memory, class Visit>
KVFERRY_DEVICE void for_each_part(Memory& memory, const Side& side, Place place, std::uint64_t position,
                                  unsigned size, Visit visit) {
  unsigned done = 0;
  while (done < size) {
    if (place.left == 0) place = locate(memory, side, position + done);
    const auto most = static_cast<unsigned>(place.left < size - done ? place.left : size - done);
    const auto take = [&](auto part) {
      if (most < sizeof part || place.address % sizeof part != 0) return false;
      visit(part, place.address, done);
      place = {place.address + sizeof part, place.left - sizeof part};
      done += sizeof part;
      return true;
    };
    take(std::uint64_t{}) || take(std::uint32_t{}) || take(std::uint16_t{}) || take(std::uint8_t{});
  }
}

/// Moves a word that is misaligned, cut short or split between pieces. An end where it is whole still gets
/// one access, which matters across PCIe.
template <class Memory>
KVFERRY_DEVICE void move_ragged_word(Memory& memory, const Move& move, std::uint64_t position) {
  const auto size =
      static_cast<unsigned>(move.end - position < sizeof(Word) ? move.end - position : sizeof(Word));
  __uint128_t bits = 0;
  if (const Place from = locate(memory, move.from, position); size == sizeof(Word) && is_whole(from)) {
    const auto word = memory.template load<Word>(from.address);
    bits = static_cast<__uint128_t>(word.high) << 64U | word.low;
  } else {
    for_each_part(memory, move.from, from, position, size,
                  [&]<class T>(T, std::uint64_t address, unsigned offset) {
                    bits |= static_cast<__uint128_t>(memory.template load<T>(address)) << (8 * offset);
                  });
  }
  if (const Place to = locate(memory, move.to, position); size == sizeof(Word) && is_whole(to)) {
    memory.store(to.address, Word{static_cast<std::uint64_t>(bits), static_cast<std::uint64_t>(bits >> 64U)});
  } else {
    for_each_part(memory, move.to, to, position, size,
                  [&]<class T>(T, std::uint64_t address, unsigned offset) {
                    memory.store(address, static_cast<T>(bits >> (8 * offset)));
                  });
  }
}

/// Of a thread's words in a tile, one a row and named by the bits of `wanted`, calls `visit(row, address)`
/// for those that are whole, and returns their bits. The fold unrolls the loop, which keeps words in
/// registers.
template <class Memory, class Visit, unsigned... rows>
KVFERRY_DEVICE unsigned for_each_whole(Memory& memory, const Side& side, std::uint64_t first, unsigned wanted,
                                       std::integer_sequence<unsigned, rows...>, Visit visit) {
  Place place;
  unsigned visited = 0;
  const auto step = [&](unsigned row) {
    place = {place.address + row_bytes, place.left > row_bytes ? place.left - row_bytes : 0};
    if ((wanted >> row & 1U) == 0) return;
    if (place.left == 0) place = locate(memory, side, first + row * row_bytes);
    if (!is_whole(place)) return;
    visit(row, place.address);
    visited |= 1U << row;
  };
  (step(rows), ...);
  return visited;
}

/// Starts every load before the first store, which keeps enough bytes in flight. Returns the rows it moved.
template <class Memory>
KVFERRY_DEVICE unsigned move_whole_words(Memory& memory, const Move& move, std::uint64_t first) {
  constexpr std::make_integer_sequence<unsigned, tile_rows> rows;
  const std::uint64_t fitting = (move.end - first + row_bytes - sizeof(Word)) / row_bytes;
  const unsigned wanted = (1U << (fitting < tile_rows ? fitting : tile_rows)) - 1;
  Word words[tile_rows];
  const auto load = [&](unsigned row, std::uint64_t from) { words[row] = memory.template load<Word>(from); };
  const auto store = [&](unsigned row, std::uint64_t to) { memory.store(to, words[row]); };
  const unsigned loaded = for_each_whole(memory, move.from, first, wanted, rows, load);
  return for_each_whole(memory, move.to, first, loaded, rows, store);
}

template <class Memory>
KVFERRY_DEVICE void run_thread(Memory memory, const Move& move, std::uint64_t thread, std::uint64_t threads) {
  const std::uint64_t lane = thread % team_threads;
  for (std::uint64_t first = move.begin + (thread - lane) * thread_bytes + lane * sizeof(Word);
       first < move.end; first += threads * thread_bytes) {
    unsigned ragged = move_whole_words(memory, move, first) ^ ((1U << tile_rows) - 1);
    for (std::uint64_t position = first; ragged != 0 && position < move.end; position += row_bytes) {
      if ((ragged & 1U) != 0) move_ragged_word(memory, move, position);
      ragged >>= 1U;
    }
  }
}

}  // namespace kvferry::cuda::kernel
