#include <algorithm>
#include <memory>
#include <optional>
#include <random>

#include "commands.hpp"
#include "kit/baseline.hpp"
#include "kit/bench.hpp"
#include "kit/gpu_limits.hpp"
#include "kit/timing.hpp"

namespace kvferry::tools {
namespace {

constexpr std::uint64_t least_pool_bytes = std::uint64_t{256} << 20;
constexpr std::uint64_t max_pieces = Batch::max_entries - 1;  // Their regions take one entry.
constexpr std::uint64_t source_seed = 1;
constexpr std::uint64_t target_seed = 2;
constexpr const char* host_region = "pieces";
constexpr const char* gpu_region = "GPU pieces";

struct WriteOptions {
  BenchOptions bench{};
  std::uint64_t pieces = 0;
  std::uint64_t piece_size = 0;
  bool baseline = false;
  bool idle = false;
  Device device = Device::cpu;
};

// One side's pool, and where its pieces lie.
class PiecePool {
 public:
  PiecePool(Engine& engine, const Home& home, std::uint64_t pieces, std::uint64_t piece_size,
            std::uint64_t seed)
      : pool(engine, home, pool_bytes(pieces, piece_size), home.gpu ? gpu_region : host_region),
        offsets(draw(pieces, piece_size, seed)),
        piece_size_(piece_size) {}

  static std::uint64_t pool_bytes(std::uint64_t pieces, std::uint64_t piece_size) {
    return std::max(least_pool_bytes, product({pieces, piece_size}).value_or(UINT64_MAX));
  }

  // One piece at random in each equal stretch of the pool, so that none overlap, and in random order. Both
  // sides must draw alike, which std::shuffle and the distributions do not promise between hosts.
  static std::vector<std::uint64_t> draw(std::uint64_t pieces, std::uint64_t piece_size, std::uint64_t seed) {
    std::mt19937_64 random(seed);
    const std::uint64_t places = pool_bytes(pieces, piece_size) / piece_size;
    std::vector<std::uint64_t> drawn(pieces);
    for (std::uint64_t i = 0; i < pieces; ++i) {
      const std::uint64_t first = i * places / pieces;
      drawn[i] = (first + random() % ((i + 1) * places / pieces - first)) * piece_size;
      std::swap(drawn[i], drawn[random() % (i + 1)]);
    }
    return drawn;
  }

  [[nodiscard]] Scattered scattered() const { return {pool.bytes().data(), offsets, piece_size_}; }

  void fill() const {
    for (std::size_t i = 0; i < offsets.size(); ++i) fill_pattern(piece(i), i);
    pool.upload();
  }

  void clear_pieces() const {
    for (std::size_t i = 0; i < offsets.size(); ++i) clear(piece(i));
    pool.upload();
  }

  /// Whether each piece is right and nothing else was ever written. It clears them.
  [[nodiscard]] bool check() const {
    pool.download();
    bool correct = true;
    for (std::size_t i = 0; i < offsets.size(); ++i) correct &= has_pattern(piece(i), i);
    clear_pieces();
    return correct && is_clear(pool.bytes());
  }

  const Pool pool;
  const std::vector<std::uint64_t> offsets;

 private:
  [[nodiscard]] std::span<std::byte> piece(std::size_t i) const {
    return pool.bytes().subspan(offsets[i], piece_size_);
  }

  std::uint64_t piece_size_;
};

void serve(const WriteOptions& options, BenchSide& side, const Message& job) {
  const std::uint64_t pieces = job.at("pieces");
  const std::uint64_t piece_size = job.at("piece_size");
  if (pieces == 0 || pieces > max_pieces || piece_size == 0) throw bad_input("the pieces are out of range");
  const bool on_gpu = job.at("on_gpu") != 0;
  require_memory("the pool", {PiecePool::pool_bytes(pieces, piece_size), on_gpu ? 2U : 1U});
  const PiecePool target = side.meter.excluding(
      [&] { return PiecePool(side.engine, parse_memory(job.text), pieces, piece_size, target_seed); });
  std::optional<PiecePool> gpu_target;
  if (on_gpu) gpu_target.emplace(side.engine, Home(Device::cuda, 1), pieces, piece_size, target_seed);
  side.reply();

  BaselineOffer offer;
  for (Message request = side.receive(); request.kind != "done"; request = side.receive()) {
    if (request.kind == "baseline") {
      offer = side.meter.excluding([&] {
        return parse_transport(request.text) == Transport::shm
                   ? offer_ring(target.scattered(), side.deadline)
                   : offer_socket(target.scattered(), side.deadline,
                                  host_of(options.bench.run.engine.listen));
      });
      side.send(offer.invitation);
    } else if (request.kind == "take" && offer.baseline) {
      const std::uint64_t method = request.at("method");
      side.reply();
      for (std::uint64_t left = request.at("count"); left > 0; --left) offer.baseline->take(method);
    } else if (request.kind == "clear") {
      target.clear_pieces();
      if (gpu_target) gpu_target->clear_pieces();
      side.reply();
    } else if (request.kind == "check") {
      side.reply({{"correct", (gpu_target && request.at("on_gpu") != 0 ? *gpu_target : target).check()}});
    } else if (request.kind == "idle") {
      side.reply({{"cpu", idle_cpu_microseconds()}});
    } else {
      request.expect("memory");
      side.reply({{"peak", side.meter.peak(target.pool.bytes())}});
    }
  }
}

// A way to write the whole batch: kvferry, or one of the baseline's methods.
struct Contender {
  Contender(std::string method, const Rounds::Repeat& work)
      : name(std::move(method)), repeat(work), rounds(work) {}

  [[nodiscard]] double median() const { return rounds.samples().median(); }

  std::string name;
  Rounds::Repeat repeat;
  Rounds rounds;
};

class WriteDriver {
 public:
  WriteDriver(const WriteOptions& options, BenchSide& side)
      : options_(options), side_(side), source_(side.meter.excluding([&] {
          return PiecePool(side.engine, options.bench.memory, options.pieces, options.piece_size,
                           source_seed);
        })) {
    source_.fill();
    if (options.device == Device::cuda) {
      gpu_source_
          .emplace(side_.engine, Home(Device::cuda, 0), options.pieces, options.piece_size, source_seed)
          .fill();
    }
    side_.call({"write",
                {{"pieces", options.pieces},
                 {"piece_size", options.piece_size},
                 {"on_gpu", gpu_source_.has_value()}},
                std::string(name_of(options.bench.memory))});
    const RemoteRegion target = side_.other().region(host_region);
    batch_ = side_.meter.excluding([&] { return make_batch(source_.pool.region(), target); });
    if (gpu_source_) {
      gpu_batch_ = make_batch(gpu_source_->pool.region(), side_.other().region(gpu_region));
      add_writes("kvferry", gpu_batch_);
    }
    if (!gpu_source_ || !pulls()) add_writes(gpu_source_ ? "the link with host memory" : "kvferry", batch_);
    if (options.baseline) add_baseline();
  }

  BenchResult run(Progress& progress) {
    progress.show("warming up");
    for (Contender& contender : contenders_) contender.rounds.warm_up();
    verbs_work_ = {};
    for (int round = 1; round <= Rounds::total; ++round) {
      progress.show(fmt::format("timing round {} of {}", round, Rounds::total));
      for (Contender& contender : contenders_) contender.rounds.run_round();
    }
    BenchResult result{
        joined(speed(), gpu_source_ ? gpu_limit(gpu_source_->pool.region().bytes()) : memory_use()), true};

    progress.show("checking every byte");
    side_.call({"clear"});
    for (const Contender& contender : contenders_) {
      Samples unused;
      contender.repeat(1, unused);
      result.verified &=
          side_.call({"check", {{"on_gpu", &contender == contenders_.data()}}}).at("correct") != 0;
    }
    if (options_.idle) {
      progress.show("idling");
      result.fields = joined(result.fields, idle_use());
    }
    return result;
  }

 private:
  [[nodiscard]] Batch make_batch(LocalRegion source, const RemoteRegion& target) const {
    const auto targets = PiecePool::draw(options_.pieces, options_.piece_size, target_seed);
    Batch batch;
    for (std::size_t i = 0; i < targets.size(); ++i) {
      batch.add(source, target, Copy{source_.offsets[i], targets[i], options_.piece_size});
    }
    return batch;
  }

  void add_writes(std::string name, const Batch& batch) {
    contenders_.emplace_back(std::move(name), [this, &batch](std::uint64_t count, Samples& seconds) {
      write(batch, count, seconds);
    });
  }

  // Only a write shows whether one GPU can reach the other.
  bool pulls() {
    Samples unused;
    write(gpu_batch_, 1, unused);
    return side_.engine.stats().gpu_to_gpu_bytes > 0;
  }

  void write(const Batch& batch, std::uint64_t count, Samples& seconds) {
    const EngineStats before = side_.engine.stats();
    for (; count > 0; --count) {
      side_.deadline.check("timing writes");
      const TransferOptions limit{.timeout = side_.deadline.remaining()};
      seconds.time([&] { require_landed(side_.other().write(batch, limit)); });
    }
    if (!gpu_source_ || &batch != &batch_) verbs_work_.add(before, side_.engine.stats());
  }

  void add_baseline() {
    const Transport transport = side_.other().transport();
    if (transport != Transport::tcp && transport != Transport::shm)
      throw bad_input("--baseline needs --transport tcp or shm");
    const Message invitation = side_.call({"baseline", {}, std::string(to_string(transport))});
    baseline_ = side_.meter.excluding([&] {
      return transport == Transport::shm ? join_ring(source_.scattered(), side_.deadline, invitation)
                                         : join_socket(source_.scattered(), side_.deadline,
                                                       host_of(side_.other_address()), invitation);
    });
    const std::vector<std::string> methods = baseline_->methods();
    for (std::size_t method = 0; method < methods.size(); ++method) {
      contenders_.emplace_back(methods[method], [this, method](std::uint64_t count, Samples& seconds) {
        side_.call({"take", {{"method", method}, {"count", count}}});
        for (; count > 0; --count) seconds.time([&] { baseline_->write(method); });
      });
    }
  }

  [[nodiscard]] Record speed() const {
    const std::uint64_t bytes = options_.pieces * options_.piece_size;
    const double median = contenders_.front().median();
    const std::uint64_t batches = contenders_.front().rounds.samples().count();
    Record fields = {{"pieces", "pieces", options_.pieces},
                     {"piece_size", "piece size", Bytes{options_.piece_size}},
                     {"bytes", "batch size", Bytes{bytes}},
                     {"pool_bytes", "each pool", Bytes{source_.pool.bytes().size()}},
                     {"batches", "batches timed", batches},
                     {"median_seconds", "median time", Seconds{median}},
                     {"bytes_per_second", "rate", rate_of(bytes, median)}};
    if (side_.other().transport() == Transport::verbs)
      fields = joined(fields, verbs_work_.each("batch", batches));
    if (!baseline_) return fields;
    const Contender& best =
        *std::ranges::min_element(std::span(contenders_).subspan(1), {}, &Contender::median);
    return joined(fields, {{"baseline_method", "baseline's method", best.name},
                           {"baseline_median_seconds", "baseline's median time", Seconds{best.median()}},
                           {"baseline_bytes_per_second", "baseline's rate", rate_of(bytes, best.median())},
                           {"ratio", "rate / baseline's rate", best.median() / median}});
  }

  [[nodiscard]] Record gpu_limit(std::span<const std::byte> pool) const {
    const std::uint64_t bytes = options_.pieces * options_.piece_size;
    const bool pulled = contenders_.size() == 1;
    Record fields = {{"gpu_transport", "transport of GPU memory",
                      std::string(to_string(pulled ? Transport::cuda : side_.other().transport()))}};
    double limit = 0;
    if (pulled) {
      limit = device_copy_seconds(pool, bytes);
      fields.push_back({"device_copy_bytes_per_second", "contiguous device copy", rate_of(bytes, limit)});
    } else {
      const double bus = bus_seconds(pool, bytes);
      const double link = contenders_.back().median();
      limit = std::max(bus, link);
      fields.push_back({"bus_bytes_per_second", "PCIe", rate_of(bytes, bus)});
      fields.push_back({"link_bytes_per_second", contenders_.back().name, rate_of(bytes, link)});
    }
    return joined(fields, {{"ratio", "rate / limit", limit / contenders_.front().median()}});
  }

  Record memory_use() {
    return {
        {"source_engine_peak_bytes", "source engine's memory", Bytes{side_.meter.peak(source_.pool.bytes())}},
        {"target_engine_peak_bytes", "target engine's memory", Bytes{side_.call({"memory"}).at("peak")}}};
  }

  Record idle_use() {
    const auto percent = [](std::uint64_t microseconds) { return static_cast<double>(microseconds) / 1e4; };
    side_.send({"idle"});
    return {{"source_idle_cpu_percent", "source's idle CPU, %", percent(idle_cpu_microseconds())},
            {"target_idle_cpu_percent", "target's idle CPU, %", percent(side_.receive().at("cpu"))}};
  }

  const WriteOptions& options_;
  BenchSide& side_;
  const PiecePool source_;
  std::optional<PiecePool> gpu_source_;
  Batch batch_;
  Batch gpu_batch_;
  std::unique_ptr<Baseline> baseline_;
  std::vector<Contender> contenders_;
  VerbsWork verbs_work_;
};

void run(const WriteOptions& options, const Given& given) {
  if (options.baseline && options.bench.run.engine.transport == Transport::verbs) {
    throw bad_input("--baseline needs --transport tcp or shm; compare verbs with ib_write_bw");
  }
  if (options.baseline && options.device == Device::cuda)
    throw bad_input("--baseline is for --device cpu; cuda always shows its limit");
  require_memory("the pools", {PiecePool::pool_bytes(options.pieces, options.piece_size),
                               options.bench.sides_here(), options.device == Device::cuda ? 2U : 1U});
  const auto drive = [&](BenchSide& side) {
    Progress progress;
    progress.show("filling the pools");
    return WriteDriver(options, side).run(progress);
  };
  run_bench({"write", drive, std::bind_front(serve, options)}, options.bench, given);
}

}  // namespace

Command bench_write_command() {
  const auto options = std::make_shared<WriteOptions>();
  const Flags own = {
      {"--pieces", "N", "Pieces in the batch", into(options->pieces, between<std::uint64_t>(1, max_pieces)),
       "1"},
      {"--piece-size", "BYTES", "Size of each, such as 256, 32KiB or 18MiB",
       into(options->piece_size, parse_size), "18MiB"},
      device_flag(options->device),
      {"--baseline", "", "Also time a bare socket (tcp) or a bare ring (shm)", into(options->baseline)},
      {"--idle", "", "Also measure the CPU that each engine uses when idle", into(options->idle)},
  };
  return {
      .name = "write",
      .summary = "Time one-sided writes of scattered pieces",
      .details =
          "The pieces lie at random in pools of at least 256 MiB. It times the whole batch, until the\n"
          "bytes are placed, for about a second. Then it clears the target, writes again and checks.\n\n"
          "One machine:  kvferry bench write --transport tcp --pieces 4096 --piece-size 32KiB\n"
          "Two hosts:    kvferry bench write --serve --listen 0.0.0.0:9000\n"
          "              kvferry bench write --peer HOST:9000 --listen 0.0.0.0",
      .flags = joined(own, bench_flags(options->bench)),
      .run = [options](const Given& given) { run(*options, given); },
  };
}

}  // namespace kvferry::tools
