// The gather/scatter kernel beside contiguous copies of the same size, on GPU 0, with every byte checked.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <string_view>
#include <vector>

#include "kvferry/outcome.hpp"
#include "transport/cuda/mover.hpp"
#include "transport/cursor.hpp"

namespace kvferry::cuda {
namespace {

constexpr std::uint64_t payload_bytes = 256 << 20;  // Several times any L2 cache.
constexpr std::uint64_t pool_bytes = 2 * payload_bytes + 256;
constexpr std::uint64_t staged_bytes = 8 << 20;  // One launch, to or from the host.
constexpr Range everything{0, payload_bytes};

enum class Form : std::uint8_t { pages, repeats, spans };

struct Shape {
  std::string_view name;
  Form form;
  std::uint64_t length;
  std::uint64_t skew = 0;
};

constexpr std::array shapes{
    Shape{"one piece", Form::spans, payload_bytes}, Shape{"32 KiB pages", Form::pages, 32768},
    Shape{"4 KiB pages", Form::pages, 4096},        Shape{"4 KiB spans", Form::spans, 4096},
    Shape{"256 B pages", Form::pages, 256},         Shape{"256 B repeats", Form::repeats, 256},
    Shape{"256 B spans", Form::spans, 256},         Shape{"4 KiB, 8 B off", Form::pages, 4096, 8},
    Shape{"4 KiB, 1 B off", Form::pages, 4096, 1},
};

// Takes half of a pool. Paged forms have 16 fields, and repeats take every other piece of 16 tokens.
Pieces scattered(const Shape& shape, std::mt19937_64& random) {
  const std::uint32_t fields = shape.form == Form::spans ? 1 : 16;
  const std::uint32_t repeats = shape.form == Form::repeats ? 16 : 1;
  const std::uint64_t spread = shape.form == Form::repeats ? 2 : 1;
  const auto count = static_cast<std::uint32_t>(payload_bytes / fields / repeats / shape.length);
  std::vector<std::uint32_t> pages(2 * count / spread);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, random);
  pages.resize(count);

  Pieces pieces;
  if (shape.form == Form::spans) {
    pieces = {.groups = {{.fields = 1, .spans = count}}, .fields = {{}}};
    for (const std::uint32_t page : pages)
      pieces.spans.push_back({page * shape.length + shape.skew, shape.length});
    return pieces;
  }
  pieces = {.groups = {{.fields = fields, .pages = count}}, .pages = std::move(pages)};
  for (std::uint64_t field = 0; field < fields; ++field) {
    pieces.fields.push_back({.offset = field * (2 * payload_bytes / fields) + shape.skew,
                             .length = shape.length,
                             .page_stride = repeats * spread * shape.length,
                             .outer_stride = spread * shape.length,
                             .outer_count = repeats});
  }
  return pieces;
}

class Bench {
 public:
  Bench() {
    for (std::uint64_t at = 0; at < pool_bytes; at += sizeof at) {
      const std::uint64_t word = random_();
      std::memcpy(original_.data() + at, &word, sizeof word);
    }
    stream_.copy(source_.data(), original_.data(), pool_bytes);
    std::memset(blank_.data(), 0xee, pool_bytes);
  }

  void run() {
    fmt::print("{}: {} MiB, as a share of a contiguous copy's speed\n", gpu_.name, payload_bytes >> 20U);
    const double device = seconds([&] { stream_.copy(flat_.data(), source_.data(), payload_bytes); });
    const double out = seconds([&] { stream_.copy(host_.data(), flat_.data(), payload_bytes); });
    const double in = seconds([&] { stream_.copy(flat_.data(), host_.data(), payload_bytes); });
    const auto rate = [](double time) { return payload_bytes / time / 1e9; };
    fmt::print("contiguous: {:.0f} GB/s on the device, {:.1f} to the host, {:.1f} from it\n\n", rate(device),
               rate(out), rate(in));
    fmt::print("{:16}{:>8}{:>9}{:>14}{:>9}{:>11}{:>11}\n", "pieces", "gather", "scatter", "side to side",
               "to host", "from host", "upload us");
    for (const Shape& shape : shapes) run(shape, device, out, in);
    fmt::print("\nEvery byte was checked.\n");
  }

 private:
  using Work = std::function<void()>;

  void run(const Shape& shape, double device, double out, double in) {
    const Pieces from = scattered(shape, random_);
    const Pieces to = scattered(shape, random_);
    const std::vector from_bases = bases(from, source_);
    const double upload = seconds([&] { mover_.upload(from, from_bases), drain(); });
    const DeviceSide source = mover_.upload(from, from_bases);
    const DeviceSide target = mover_.upload(to, bases(to, target_));
    pack(from, original_, expected_.data());
    const Flat flat{address_of(flat_.data())};
    const auto host = [&](Range part) { return Flat{address_of(host_.data()) + part.begin, true}; };

    const auto gathering = [&](const GpuMemory& buffer, const Work& work) {
      stream_.copy(buffer.data(), blank_.data(), payload_bytes);
      const double time = seconds(work);
      stream_.copy(fetched_.data(), buffer.data(), payload_bytes);
      drain();
      verify(fetched_.data());
      return time;
    };
    const auto scattering = [&](const Work& work) {
      stream_.copy(target_.data(), blank_.data(), pool_bytes);
      const double time = seconds(work);
      stream_.copy(fetched_.data(), target_.data(), pool_bytes);
      drain();
      pack(to, fetched_, packed_.data());
      verify(packed_.data());
      return time;
    };
    const double gather = gathering(flat_, [&] { mover_.gather(source, everything, flat); });
    const double scatter = scattering([&] { mover_.scatter(flat, target, everything); });
    const double copy = scattering([&] { mover_.copy(source, target, everything); });
    const double to_host =
        gathering(host_, staged([&](Range part) { mover_.gather(source, part, host(part)); }));
    const double from_host =
        scattering(staged([&](Range part) { mover_.scatter(host(part), target, part); }));
    fmt::print("{:16}{:>7.0f}%{:>8.0f}%{:>13.0f}%{:>8.0f}%{:>10.0f}%{:>11.0f}\n", shape.name,
               100 * device / gather, 100 * device / scatter, 100 * device / copy, 100 * out / to_host,
               100 * in / from_host, upload * 1e6);
  }

  // The median of five rounds of at least 4 ms. A round is queued whole, so launches overlap the work.
  double seconds(const Work& work) {
    const auto round = [&](int calls) {
      drain();
      const auto start = std::chrono::steady_clock::now();
      for (int call = 0; call < calls; ++call) work();
      drain();
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
    };
    round(1);
    const int calls = 1 + static_cast<int>(4e-3 / round(1));
    std::array<double, 5> times{};
    for (double& time : times) time = round(calls);
    std::ranges::sort(times);
    return times[times.size() / 2];
  }

  static Work staged(const std::function<void(Range)>& move) {
    return [move] {
      for (std::uint64_t at = 0; at < payload_bytes; at += staged_bytes) move({at, at + staged_bytes});
    };
  }
  void drain() {
    drained_.record(stream_);
    drained_.wait();
  }
  static std::vector<std::uint64_t> bases(const Pieces& pieces, const GpuMemory& pool) {
    return std::vector(pieces.fields.size(), address_of(pool.data()));
  }
  static void pack(const Pieces& pieces, const GpuMemory& pool, std::byte* out) {
    const std::vector on_host = bases(pieces, pool);
    for (Cursor cursor(pieces, on_host); !cursor.done();) {
      const Run run = cursor.next(payload_bytes);
      out = std::copy_n(run.data(), run.length, out);
    }
  }
  void verify(const std::byte* moved) const {
    if (std::memcmp(moved, expected_.data(), payload_bytes) != 0) {
      throw Error(Status::failed, "the kernel moved the wrong bytes");
    }
  }

  const Gpu& gpu_ = open_gpu(0);
  std::mt19937_64 random_{1};
  GpuMemory source_ = allocate_device(gpu_, pool_bytes);
  GpuMemory target_ = allocate_device(gpu_, pool_bytes);
  GpuMemory flat_ = allocate_device(gpu_, payload_bytes);
  GpuMemory host_ = allocate_pinned(gpu_, payload_bytes);
  GpuMemory original_ = allocate_pinned(gpu_, pool_bytes);
  GpuMemory blank_ = allocate_pinned(gpu_, pool_bytes);
  GpuMemory fetched_ = allocate_pinned(gpu_, pool_bytes);
  std::vector<std::byte> expected_ = std::vector<std::byte>(payload_bytes);
  std::vector<std::byte> packed_ = std::vector<std::byte>(payload_bytes);
  Stream stream_{gpu_};
  Event drained_{gpu_};
  Mover mover_{stream_};
};

}  // namespace
}  // namespace kvferry::cuda

int main() try { kvferry::cuda::Bench().run(); } catch (const std::exception& error) {
  std::fprintf(stderr, "bench_gpu_kernel: %s\n", error.what());
  return 1;
}
