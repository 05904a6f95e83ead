// Seeded batches of every shape, with what they mean worked out apart from the product's cursor.
#pragma once

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "kvferry/batch.hpp"

namespace kvferry::test {

struct RandomBatch {
  static constexpr std::size_t group_bytes = 256 << 10;
  static constexpr std::size_t groups = 4;
  static constexpr std::size_t region_bytes = groups * group_bytes;

  /// No two pieces overlap, on either side.
  RandomBatch(unsigned seed, LocalRegion local, const RemoteRegion& remote) : random_(seed) {
    for (std::size_t group = 0; group < groups; ++group) {
      if (pick(0, 3) == 0) continue;
      pick(0, 1) == 0 ? add_spans(local, remote, group * group_bytes)
                      : add_pages(local, remote, group * group_bytes);
    }
  }

  Batch batch;
  std::vector<Copy> copies;  ///< In the batch's order.

 private:
  std::uint32_t pick(std::uint32_t low, std::uint32_t high) { return low + random_() % (high - low + 1); }

  std::vector<std::uint32_t> some_of(std::uint32_t total, std::uint32_t count) {
    std::vector<std::uint32_t> numbers(total);
    std::iota(numbers.begin(), numbers.end(), 0);
    if (pick(0, 2) > 0) std::shuffle(numbers.begin(), numbers.end(), random_);
    numbers.resize(count);
    return numbers;
  }

  void add_spans(LocalRegion local, const RemoteRegion& remote, std::uint64_t base) {
    const std::uint32_t cell = 1U << pick(6, 17);
    const std::uint32_t cells = group_bytes / cell;
    const std::uint32_t count = pick(1, std::min(cells, 200U));
    const auto ours = some_of(cells, count);
    const auto theirs = some_of(cells, count);
    std::vector<Copy> spans;
    for (std::uint32_t i = 0; i < count; ++i) {
      const std::uint32_t length = pick(0, 1) == 0 ? cell : pick(0, cell);
      spans.push_back({base + ours[i] * cell + pick(0, cell - length),
                       base + theirs[i] * cell + pick(0, cell - length), length});
    }
    batch.add(local, remote, spans);
    copies.insert(copies.end(), spans.begin(), spans.end());
  }

  void add_pages(LocalRegion local, const RemoteRegion& remote, std::uint64_t base) {
    const std::uint32_t length = pick(0, 1) == 0 ? 1U << pick(0, 11) : pick(1, 2000);
    const std::uint32_t outer = pick(1, 4);
    const std::uint32_t inner = pick(1, 4);
    const std::uint64_t page = std::uint64_t{length} * outer * inner + pick(0, 1) * pick(0, 64);
    const std::uint32_t fields = pick(1, 3);
    const auto pages = static_cast<std::uint32_t>(std::min<std::uint64_t>(group_bytes / fields / page, 12));
    const std::uint32_t count = pick(1, pages);
    const auto ours = some_of(pages, count);
    const auto theirs = some_of(pages, count);
    const bool transposed = pick(0, 1) == 0;
    const Repeat outer_repeat{outer, length * inner, transposed ? length : length * inner};
    const Repeat inner_repeat{inner, length, transposed ? length * outer : length};
    std::vector<PageField> list;
    for (std::uint32_t field = 0; field < fields; ++field) {
      const std::uint64_t start = base + field * pages * page;
      list.push_back({local, remote, start, start, page, page, length, outer_repeat, inner_repeat});
      for (std::uint32_t i = 0; i < count * outer * inner; ++i) {
        const std::uint32_t o = i / inner % outer;
        const std::uint32_t n = i % inner;
        copies.push_back({start + ours[i / inner / outer] * page + o * outer_repeat.local_stride + n * length,
                          start + theirs[i / inner / outer] * page + o * outer_repeat.remote_stride +
                              n * inner_repeat.remote_stride,
                          length});
      }
    }
    batch.add_pages(ours, theirs, list);
  }

  std::mt19937 random_;
};

}  // namespace kvferry::test
