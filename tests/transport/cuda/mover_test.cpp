#include "transport/cuda/mover.hpp"

#include <algorithm>
#include <array>
#include <future>
#include <numeric>
#include <random>
#include <ranges>

#include "common/catch.hpp"
#include "gate.hpp"
#include "gpu_test.hpp"
#include "kvferry/batch.hpp"
#include "transport/cursor.hpp"
#include "transport/extent.hpp"

namespace kvferry::test {
namespace {

using cuda::address_of;
using cuda::Range;

constexpr std::size_t guard_bytes = 64;

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::uint64_t up_to(std::uint64_t most) { return engine_() % (most + 1); }
  std::uint64_t one_of(std::initializer_list<std::uint64_t> values) {
    return values.begin()[up_to(values.size() - 1)];
  }
  Bytes bytes(std::size_t size) {
    std::vector<std::uint64_t> words(size / 8 + 1);
    std::ranges::generate(words, std::ref(engine_));
    const auto* const first = reinterpret_cast<const std::uint8_t*>(words.data());
    return {first, first + size};
  }
  /// Distinct numbers below `count` + 2.
  std::vector<std::uint32_t> pages(std::size_t count) {
    std::vector<std::uint32_t> numbers(count + 2);
    std::iota(numbers.begin(), numbers.end(), 0);
    std::ranges::shuffle(numbers, engine_);
    numbers.resize(count);
    return numbers;
  }

 private:
  std::mt19937_64 engine_;
};

/// Pieces never overlap, so that any order of writing them gives the same bytes.
class RandomBatch {
 public:
  explicit RandomBatch(Random& random) : random_(random), unit_(random.one_of({1, 1, 2, 4, 8, 16, 16, 256})) {
    for (std::uint64_t groups = 1 + random.up_to(4); groups > 0; --groups) {
      random.up_to(1) == 0 ? add_spans() : add_pages();
    }
  }

  Batch batch;

 private:
  std::uint64_t length() { return unit_ * (1 + random_.up_to(random_.one_of({2, 40, 600, 5000}) / unit_)); }
  std::uint64_t gap() { return unit_ * random_.one_of({0, 0, 1, 3}); }
  std::uint64_t claim(std::size_t side, std::uint64_t size) {
    used_[side] += gap();
    return std::exchange(used_[side], used_[side] + size);
  }

  void add_spans() {
    std::vector<Copy> copies(1 + random_.up_to(random_.one_of({1, 10, 100})));
    for (Copy& copy : copies) {
      copy.length = length();
      copy.local_offset = claim(0, copy.length);
    }
    for (Copy& copy : std::views::reverse(copies)) copy.remote_offset = claim(1, copy.length);
    batch.add({random_.up_to(1)}, {random_.up_to(1)}, copies);
  }

  void add_pages() {
    const std::size_t pages = 1 + random_.up_to(6);
    std::vector<PageField> fields(1 + random_.up_to(2));
    for (PageField& field : fields) {
      field = {.local = {random_.up_to(1)}, .remote = {random_.up_to(1)}, .length = length()};
      field.outer.count = random_.one_of({1, 1, 2, 5});
      field.inner.count = random_.one_of({1, 1, 3, 4});
      // One side nests the repeats the other way round, as when tokens and heads change places.
      field.inner.local_stride = field.length + gap();
      field.outer.local_stride = field.inner.local_stride * field.inner.count + gap();
      field.local_stride = field.outer.local_stride * field.outer.count + gap();
      field.local_offset = claim(0, field.local_stride * (pages + 2));
      field.outer.remote_stride = field.length + gap();
      field.inner.remote_stride = field.outer.remote_stride * field.outer.count + gap();
      field.remote_stride = field.inner.remote_stride * field.inner.count + gap();
      field.remote_offset = claim(1, field.remote_stride * (pages + 2));
    }
    const std::vector<std::uint32_t> local = random_.pages(pages);
    batch.add_pages(local, random_.pages(pages), fields);
  }

  Random& random_;
  std::uint64_t unit_;
  std::array<std::uint64_t, 2> used_{};
};

/// Random bytes on the GPU, and what they should be.
struct Mirror {
  Mirror(Random& random, std::size_t size, bool on_host)
      : expected(random.bytes(size + 2 * guard_bytes)),
        memory((on_host ? cuda::allocate_pinned : cuda::allocate_device)(gpu(), expected.size())) {
    put(memory.data(), expected);
  }

  [[nodiscard]] std::uint64_t on_gpu() const { return address_of(memory.data()) + guard_bytes; }
  [[nodiscard]] std::uint64_t on_cpu() const { return address_of(expected.data()) + guard_bytes; }
  [[nodiscard]] bool agrees() const { return fetch(memory.bytes()) == expected; }

  Bytes expected;
  GpuMemory memory;
};

/// One side, whose regions lie one after another in a mirror.
struct Side {
  Side(Random& random, const Pieces& given)
      : pieces(given),
        region_bytes((std::ranges::max(measure(pieces).extents, {}, &Extent::end).end + 255) / 256 * 256),
        mirror(random,
               (std::ranges::max(pieces.fields, {}, &Pieces::Field::region).region + 1) * region_bytes,
               false) {}

  [[nodiscard]] std::vector<std::uint64_t> bases(std::uint64_t first) const {
    std::vector<std::uint64_t> all;
    all.reserve(pieces.fields.size());
    for (const Pieces::Field& field : pieces.fields) all.push_back(first + field.region * region_bytes);
    return all;
  }
  cuda::DeviceSide upload(cuda::Mover& mover) const { return mover.upload(pieces, bases(mirror.on_gpu())); }
  /// Calls `visit(run, at)`, where `at` counts from the start of the range.
  void walk(Range range, auto visit) const {
    const std::vector<std::uint64_t> on_cpu = bases(mirror.on_cpu());
    Cursor cursor(pieces, on_cpu);
    cursor.skip(range.begin);
    for (std::uint64_t at = 0; at < range.end - range.begin;) {
      const Run run = cursor.next(range.end - range.begin - at);
      visit(run, at);
      at += run.length;
    }
  }
  void gather(Range range, std::uint64_t to) const {
    walk(range,
         [&](Run run, std::uint64_t at) { std::memcpy(cuda::pointer_to(to + at), run.data(), run.length); });
  }
  void scatter(std::uint64_t from, Range range) {
    walk(range, [&](Run run, std::uint64_t at) {
      std::memcpy(run.data(), cuda::pointer_to(from + at), run.length);
    });
  }

  const Pieces& pieces;
  std::uint64_t region_bytes;
  Mirror mirror;
};

Range any_range(Random& random, std::uint64_t bytes) {
  const std::uint64_t begin = random.up_to(bytes) / 16 * random.one_of({0, 16, 16, 15});
  return {begin, random.up_to(2) == 0 ? bytes : begin + random.up_to(bytes - begin)};
}

// Gathers, scatters and copies, and compares every byte of every buffer with what the CPU's cursor makes.
void check_moves(cuda::Mover& mover, Random& random, const Pieces& from, const Pieces& to, bool whole) {
  const std::uint64_t bytes = measure(from).bytes;
  const auto pick = [&] { return whole ? Range{0, bytes} : any_range(random, bytes); };
  const bool on_host = random.up_to(1) == 0;
  const std::uint64_t skew = random.one_of({0, 0, 1, 8});
  Side source(random, from);
  Side scattered(random, to);
  Side copied(random, to);
  const Mirror gathered(random, skew + bytes, on_host);
  const Mirror fresh(random, skew + bytes, on_host);
  const cuda::DeviceSide uploaded = source.upload(mover);
  REQUIRE(uploaded.bytes() == bytes);

  Range range = pick();
  mover.gather(uploaded, range, {gathered.on_gpu() + skew, on_host});
  source.gather(range, gathered.on_cpu() + skew);

  range = pick();
  mover.scatter({fresh.on_gpu() + skew, on_host}, scattered.upload(mover), range);
  scattered.scatter(fresh.on_cpu() + skew, range);

  range = pick();
  mover.copy(uploaded, copied.upload(mover), range);
  Bytes between(bytes);
  source.gather(range, address_of(between.data()));
  copied.scatter(address_of(between.data()), range);

  drain(mover.stream());
  CHECK(gathered.agrees());
  CHECK(scattered.mirror.agrees());
  CHECK(copied.mirror.agrees());
  CHECK(source.mirror.agrees());
}

Pieces one_span(std::uint64_t offset, std::uint64_t length) {
  return {.groups = {{.fields = 1, .spans = 1}}, .fields = {{}}, .spans = {{offset, length}}};
}

}  // namespace

TEST_CASE("the kernel's division is exact") {
  Random random(1);
  std::size_t wrong = 0;
  for (int round = 0; round < 100'000; ++round) {
    const std::uint64_t number =
        (~std::uint64_t{0} - random.up_to(random.one_of({2, ~std::uint64_t{1}}))) >> random.up_to(63);
    const std::uint64_t divisor = 1 + (random.up_to(~std::uint64_t{1}) >> random.up_to(63));
    std::uint64_t quotient = number;
    const std::uint64_t rest = cuda::kernel::divide(quotient, divisor, cuda::kernel::reciprocal_of(divisor));
    wrong += quotient != number / divisor || rest != number % divisor ? 1 : 0;
  }
  CHECK(wrong == 0);
}

TEST_CASE("the kernel moves what the CPU's cursor moves, and nothing else", "[kernel]") {
  cuda::Mover mover{cuda::Stream(gpu())};
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const Batch batch = RandomBatch(random).batch;
    check_moves(mover, random, batch.local(), batch.remote(), false);
  }
}

TEST_CASE("the kernel moves one large piece, and a million tiny ones", "[kernel]") {
  constexpr std::uint32_t count = 1 << 20;
  cuda::Mover mover{cuda::Stream(gpu())};
  Random random(2);
  Pieces spans{.groups = {{.fields = 1, .spans = count}}, .fields = {{}}};
  for (std::uint64_t i = 0; i < count; ++i) spans.spans.push_back({(count - i) * 5, i % 2 == 0 ? 1U : 5U});
  const Pieces repeats{.groups = {{.fields = 1, .pages = 1024}},
                       .fields = {{0, 1, 3, 4096, 128, 4, 32, 32}},
                       .pages = random.pages(1024)};
  check_moves(mover, random, spans, repeats, true);
  check_moves(mover, random, one_span(16, 3 * count), spans, true);
}

TEST_CASE("positions and offsets beyond 4 GiB do not wrap") {
  constexpr std::uint64_t far = std::uint64_t{5} << 30U;
  cuda::Mover mover{cuda::Stream(gpu())};
  const GpuMemory memory = cuda::allocate_device(gpu(), far + 4096);
  const GpuMemory out = cuda::allocate_device(gpu(), 4096);
  const Bytes tail = Random(3).bytes(4096);
  put(memory.data() + far, tail);
  const Pieces paged{
      .groups = {{.fields = 1, .pages = 2}},
      .fields = {{.length = 4096, .page_stride = far, .outer_count = 1 << 20, .inner_count = 1 << 14}},
      .pages = {0, 1}};
  const Pieces pieces = GENERATE_COPY(one_span(0, far + 4096), paged);
  const cuda::DeviceSide side = mover.upload(pieces, std::array{address_of(memory.data())});
  mover.gather(side, {side.bytes() - 4096, side.bytes()}, {address_of(out.data())});
  drain(mover.stream());
  CHECK(fetch(out.bytes()) == tail);
}

TEST_CASE("a range outside the side, or another mover's side, is refused") {
  cuda::Mover mover{cuda::Stream(gpu())};
  cuda::Mover other{cuda::Stream(gpu())};
  const GpuMemory memory = cuda::allocate_device(gpu(), 64);
  const cuda::Flat flat{address_of(memory.data())};
  const cuda::DeviceSide side = mover.upload(one_span(0, 32), std::array{flat.address});
  const cuda::DeviceSide empty = mover.upload({}, {});
  CHECK(thrown_by([&] { mover.gather(side, {0, 33}, flat); }).status == Status::out_of_bounds);
  CHECK(thrown_by([&] { mover.scatter(flat, side, {9, 8}); }).status == Status::out_of_bounds);
  CHECK(thrown_by([&] { mover.copy(side, empty, {0, 1}); }).status == Status::out_of_bounds);
  CHECK(thrown_by([&] { other.gather(side, {0, 32}, flat); }).status == Status::invalid_argument);
  CHECK(thrown_by([&] { mover.gather(empty, {0, 0}, flat); }).landed());
}

TEST_CASE("moves wait for their producer's event, and their caller waits for nothing") {
  const cuda::Stream producer(gpu());
  const cuda::Event produced(gpu());
  const cuda::Event moved(gpu());
  cuda::Mover mover{cuda::Stream(gpu())};
  const GpuMemory source = cuda::allocate_device(gpu(), 256);
  const GpuMemory target = cuda::allocate_device(gpu(), 256);
  const GpuMemory input = cuda::allocate_pinned(gpu(), 256);
  const Bytes bytes = Random(4).bytes(256);
  std::memcpy(input.data(), bytes.data(), bytes.size());

  Gate gate(producer);
  producer.copy(source.data(), input.data(), 256);
  produced.record(producer);
  mover.stream().wait_for(produced);
  // Each side goes while its table has yet to be uploaded, so the next must not take its place.
  for (std::uint64_t offset = 0; offset < 256; offset += 64) {
    mover.gather(mover.upload(one_span(offset, 64), std::array{address_of(source.data())}), {0, 64},
                 {address_of(target.data() + offset)});
  }
  moved.record(mover.stream());
  CHECK_FALSE(moved.done());
  CHECK_FALSE(produced.done());

  gate.open();
  moved.wait();
  CHECK(moved.done());
  CHECK(fetch(target.bytes()) == bytes);
}

TEST_CASE("a borrowed stream and event outlive their borrower") {
  const cuda::Stream stream(gpu());
  const cuda::Event event(gpu());
  cuda::Event(gpu(), event.handle()).record(cuda::Stream(gpu(), stream.handle()));
  drain(stream);
  CHECK(event.done());
}

}  // namespace kvferry::test
