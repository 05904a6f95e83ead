#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>

#include "commands.hpp"
#include "kit/memory.hpp"
#include "kit/report.hpp"
#include "kit/timing.hpp"
#include "kvferry/gpu.hpp"
#include "kvferry/gpu_mover.hpp"

namespace kvferry::tools {
namespace {

constexpr std::uint64_t size_unit = 1 << 20;
constexpr std::uint64_t max_size = std::uint64_t{4} << 30;
constexpr std::uint64_t max_skew = 256;

struct GpuOptions {
  std::uint64_t size = 0;
  int gpu = 0;
  bool json = false;
};

enum class Form : std::uint8_t { pages, repeats, spans };

struct Shape {
  std::string_view name;
  Form form;
  std::uint64_t length;
  std::uint64_t skew = 0;
};

std::array<Shape, 9> shapes(std::uint64_t size) {
  return {{{"one piece", Form::spans, size},
           {"32 KiB pages", Form::pages, 32768},
           {"4 KiB pages", Form::pages, 4096},
           {"4 KiB spans", Form::spans, 4096},
           {"256 B pages", Form::pages, 256},
           {"256 B repeats", Form::repeats, 256},
           {"256 B spans", Form::spans, 256},
           {"4 KiB pages, 8 B off", Form::pages, 4096, 8},
           {"4 KiB pages, 1 B off", Form::pages, 4096, 1}}};
}

// Takes half of a pool. Paged forms have 16 fields, and repeats take every other piece of 16 tokens.
Pieces scattered(const Shape& shape, std::uint64_t size, std::mt19937_64& random) {
  const std::uint32_t fields = shape.form == Form::spans ? 1 : 16;
  const std::uint32_t repeats = shape.form == Form::repeats ? 16 : 1;
  const std::uint64_t spread = shape.form == Form::repeats ? 2 : 1;
  const auto count = static_cast<std::uint32_t>(size / fields / repeats / shape.length);
  std::vector<std::uint32_t> pages(2 * std::size_t{count} / spread);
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
    pieces.fields.push_back({.offset = field * (2 * size / fields) + shape.skew,
                             .length = shape.length,
                             .page_stride = repeats * spread * shape.length,
                             .outer_stride = spread * shape.length,
                             .outer_count = repeats});
  }
  return pieces;
}

// What a gather of scattered()'s pieces should give.
void pack(const Pieces& pieces, const GpuMemory& pool, std::byte* out) {
  const auto take = [&](std::uint64_t offset, std::uint64_t length) {
    out = std::copy_n(pool.data() + offset, length, out);
  };
  for (const Pieces::Span& span : pieces.spans) take(span.offset, span.length);
  for (const Pieces::Field& field : pieces.fields) {
    for (const std::uint32_t page : pieces.pages) {
      for (std::uint32_t i = 0; i < field.outer_count; ++i) take(field.offset_of(page, i, 0), field.length);
    }
  }
}

class KernelBench {
 public:
  explicit KernelBench(const GpuOptions& options) : size_(options.size), gpu_(options.gpu) {
    fill_pattern(original_.bytes(), 1);
    clear(blank_.bytes());
    mover_.copy(source_.bytes(), original_.bytes());
    on_device_ = seconds([&] { mover_.copy(flat_.bytes(), source_.bytes().first(size_)); });
    to_host_ = seconds([&] { mover_.copy(host_.bytes(), flat_.bytes()); });
    from_host_ = seconds([&] { mover_.copy(flat_.bytes(), host_.bytes()); });
  }

  [[nodiscard]] Record limits() const {
    return {{"bytes", "moved", Bytes{size_}},
            {"device_copy_bytes_per_second", "contiguous, on the device", rate_of(size_, on_device_)},
            {"to_host_bytes_per_second", "contiguous, to the host", rate_of(size_, to_host_)},
            {"from_host_bytes_per_second", "contiguous, from the host", rate_of(size_, from_host_)}};
  }

  Record run(const Shape& shape) {
    const Pieces from = scattered(shape, size_, random_);
    const Pieces to = scattered(shape, size_, random_);
    const double upload = seconds([&] {
      std::ignore = mover_.upload(from, source_.bytes());
      mover_.wait();
    });
    const GpuPieces source = mover_.upload(from, source_.bytes());
    const GpuPieces target = mover_.upload(to, target_.bytes());
    pack(from, original_, expected_.data());

    const auto gather = [&](const GpuMemory& buffer) {
      const double time = timed_into(buffer, [&] { mover_.copy(buffer.bytes(), source); });
      check(fetched_.data());
      return time;
    };
    const auto scatter = [&](const auto& whence) {
      const double time = timed_into(target_, [&] { mover_.copy(target, whence); });
      pack(to, fetched_, packed_.data());
      check(packed_.data());
      return time;
    };
    // In this order, because each scatter reads what the gather before it wrote.
    return {{"pieces", "pieces", std::string(shape.name)},
            {"gather_ratio", "gather", on_device_ / gather(flat_)},
            {"scatter_ratio", "scatter", on_device_ / scatter(flat_.bytes())},
            {"side_to_side_ratio", "side to side", on_device_ / scatter(source)},
            {"to_host_ratio", "to host", to_host_ / gather(host_)},
            {"from_host_ratio", "from host", from_host_ / scatter(host_.bytes())},
            {"upload_seconds", "upload", Seconds{upload}}};
  }

  [[nodiscard]] bool verified() const { return verified_; }

 private:
  using Work = std::function<void()>;

  // The median of five rounds of at least 4 ms. A round is queued whole, so launches overlap the work.
  double seconds(const Work& work) {
    const auto round = [&](int calls) {
      mover_.wait();
      const Clock::time_point start = Clock::now();
      for (int call = 0; call < calls; ++call) work();
      mover_.wait();
      return seconds_since(start) / calls;
    };
    round(1);
    const int calls = 1 + static_cast<int>(4e-3 / round(1));
    Samples times;
    for (int i = 0; i < Rounds::total; ++i) times.add(round(calls));
    return times.median();
  }

  // Clears `destination` first, and fetches it afterwards.
  double timed_into(const GpuMemory& destination, const Work& work) {
    mover_.copy(destination.bytes(), blank_.bytes().first(destination.size()));
    const double time = seconds(work);
    mover_.copy(fetched_.bytes().first(destination.size()), destination.bytes());
    mover_.wait();
    return time;
  }

  void check(const std::byte* moved) { verified_ &= std::memcmp(moved, expected_.data(), size_) == 0; }

  const std::uint64_t size_;
  const int gpu_;
  const std::uint64_t pool_bytes_ = 2 * size_ + max_skew;
  std::mt19937_64 random_{1};
  GpuMemory source_ = allocate_gpu_memory(gpu_, pool_bytes_);
  GpuMemory target_ = allocate_gpu_memory(gpu_, pool_bytes_);
  GpuMemory flat_ = allocate_gpu_memory(gpu_, size_);
  GpuMemory host_ = allocate_pinned_memory(gpu_, size_);
  GpuMemory original_ = allocate_pinned_memory(gpu_, pool_bytes_);
  GpuMemory blank_ = allocate_pinned_memory(gpu_, pool_bytes_);
  GpuMemory fetched_ = allocate_pinned_memory(gpu_, pool_bytes_);
  std::vector<std::byte> expected_ = std::vector<std::byte>(size_);
  std::vector<std::byte> packed_ = std::vector<std::byte>(size_);
  GpuMover mover_{gpu_};  // Goes first, and waits for its copies.
  double on_device_ = 0;
  double to_host_ = 0;
  double from_host_ = 0;
  bool verified_ = true;
};

void run(const GpuOptions& options) {
  if (options.size % size_unit != 0 || options.size > max_size)
    throw bad_input("--size must be a multiple of 1MiB, up to 4GiB");
  require_memory("the buffers", {options.size, 9});
  KernelBench bench(options);
  Report report{bench.limits(), "shapes"};
  {
    Progress progress;
    for (const Shape& shape : shapes(options.size)) {
      progress.show(fmt::format("timing {}", shape.name));
      report.list.push_back(bench.run(shape));
    }
  }
  print_verified(report, bench.verified(), options.json);
}

}  // namespace

Command bench_gpu_command() {
  const auto options = std::make_shared<GpuOptions>();
  return {
      .name = "gpu",
      .summary = "Time the gather/scatter kernel on one GPU",
      .details =
          "Pieces lie at random in pools of twice the size. Each figure is the kernel's rate over that of\n"
          "one contiguous copy in the same run, and every byte is checked.",
      .flags = {{"--size", "BYTES", "What one launch moves; keep it well above the GPU's L2 cache",
                 into(options->size, parse_size), "256MiB"},
                {"--gpu", "N", "The GPU's ordinal", into(options->gpu, between(0, 1023)), "0"},
                {"--json", "", "Report in JSON", into(options->json)}},
      .run = [options](const Given&) { run(*options); },
  };
}

}  // namespace kvferry::tools
