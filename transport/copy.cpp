#include "transport/copy.hpp"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace kvferry {
namespace {

constexpr std::size_t line = 64;

struct Move {
  std::byte* to;
  const std::byte* from;
  std::size_t length;
};

using StreamLines = void (*)(std::byte* to, const std::byte* from, std::size_t length);

#if defined(__x86_64__)
[[gnu::target("avx512f")]] void stream_avx512(std::byte* to, const std::byte* from, std::size_t length) {
  for (std::size_t at = 0; at < length; at += sizeof(__m512i)) {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
  }
}

[[gnu::target("avx")]] void stream_avx(std::byte* to, const std::byte* from, std::size_t length) {
  for (std::size_t at = 0; at < length; at += sizeof(__m256i)) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to + at),
                        _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + at)));
  }
}

StreamLines best_stream_lines() {
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) return stream_avx512;
  return __builtin_cpu_supports("avx") ? stream_avx : nullptr;
}

// Streaming stores are not ordered with the store that announces them.
void finish_streaming() { _mm_sfence(); }
#else
// Arm cores notice a run of full-line stores and stream it by themselves.
StreamLines best_stream_lines() { return nullptr; }
void finish_streaming() {}
#endif

const StreamLines stream_lines = best_stream_lines();

void stream(const Move& move) {
  const std::size_t head = std::min(-reinterpret_cast<std::uintptr_t>(move.to) % line, move.length);
  const std::size_t body = (move.length - head) / line * line;
  const std::size_t tail = move.length - head - body;
  if (head > 0) std::memcpy(move.to, move.from, head);
  stream_lines(move.to + head, move.from + head, body);
  if (tail > 0) std::memcpy(move.to + head + body, move.from + head + body, tail);
}

// The hardware finds a run only after a few misses, which for a small piece is most of it. Forced inline,
// because GCC drops calls to a function that does nothing but prefetch.
[[gnu::always_inline]] inline void prefetch(const Move& move, bool streaming) {
  constexpr std::size_t reach = 1024;
  for (std::size_t at = 0; at < std::min(move.length, reach); at += line) __builtin_prefetch(move.from + at);
  if (move.length > reach) {
    // Long copies write whole lines without reading them, so only the address translation is worth having.
    if (streaming) __builtin_prefetch(move.to, 0, 0);
  } else if (!streaming) {
    for (std::size_t at = 0; at < move.length; at += line) __builtin_prefetch(move.to + at, 1);
  }
}

// Makes the moves that `next` gives, until one is empty, looking a few ahead.
void run(auto next, Stores stores) {
  constexpr std::size_t ahead = 16;
  const bool streaming = stores == Stores::streaming && stream_lines != nullptr;
  std::array<Move, ahead> waiting;  // NOLINT(*-member-init): each is written before it is read.
  const auto make = [&](const Move& move) {
    streaming ? stream(move) : void(std::memcpy(move.to, move.from, move.length));
  };
  std::size_t count = 0;
  for (Move move = next(); move.length > 0; move = next()) {
    prefetch(move, streaming);
    if (count >= ahead) make(waiting[count % ahead]);
    waiting[count++ % ahead] = move;
  }
  for (std::size_t i = count - std::min(count, ahead); i < count; ++i) make(waiting[i % ahead]);
  if (streaming) finish_streaming();
}

}  // namespace

Stores stores_for(std::uint64_t transfer_bytes) {
  constexpr std::uint64_t beyond_the_cache = 8 << 20;
  return transfer_bytes >= beyond_the_cache ? Stores::streaming : Stores::cached;
}

void gather(Cursor& from, std::span<std::byte> to) {
  run(
      [&] {
        const Run source = from.next(to.size());
        return Move{std::exchange(to, to.subspan(source.length)).data(), source.data(), source.length};
      },
      Stores::cached);
}

void scatter(std::span<const std::byte> from, Cursor& to, Stores stores) {
  run(
      [&] {
        const Run target = to.next(from.size());
        return Move{target.data(), std::exchange(from, from.subspan(target.length)).data(), target.length};
      },
      stores);
}

void copy(PairCursor& sides, std::uint64_t limit, Stores stores) {
  run(
      [&] {
        const RunPair pair = sides.next(limit);
        limit -= pair.first.length;
        return Move{pair.second.data(), pair.first.data(), pair.first.length};
      },
      stores);
}

}  // namespace kvferry
