// The driver is the prefill rank, with an embedded server.
#include <algorithm>
#include <memory>
#include <thread>

#include "commands.hpp"
#include "kit/bench.hpp"
#include "kit/kv_workloads.hpp"
#include "kit/timing.hpp"

namespace kvferry::tools {
namespace {

constexpr std::uint64_t contiguous_seed = 1;
constexpr int layered_runs = 5;
constexpr double compute_over_link = 2;  // A layer's simulated compute, over its share of a whole transfer.

struct KvOptions {
  BenchOptions bench{};
  std::vector<KvWorkload> chosen;
  std::uint64_t tokens = 0;
  bool list = false;

  [[nodiscard]] std::span<const KvWorkload> workloads() const {
    return chosen.empty() ? kv_workloads() : std::span(chosen);
  }
};

class Decode {
 public:
  Decode(BenchSide& side, const Message& job, const KvWorkload& workload)
      : side_(side),
        share_(checked_share(workload, job.at("tokens"))),
        cache_(side.engine, static_cast<Memory>(job.at("memory")), share_),
        receiver_(side.engine, workload.pair_layout(cache_)) {}

  void answer(const Message& request) {
    const std::span<std::byte> pool = cache_.pool().bytes();
    if (request.kind == "ask") {
      receive(request.text, request.at("room"));
    } else if (request.kind == "clear") {
      clear(pool);
      side_.reply();
    } else if (request.kind == "check") {
      side_.reply({{"correct", cache_.holds_only_prompt()}});
    } else if (request.kind == "check_contiguous") {
      side_.reply({{"correct", has_pattern(pool.first(share_.bytes()), contiguous_seed)}});
    } else {
      request.expect("status");
      side_.reply();
    }
  }

 private:
  static KvShare checked_share(const KvWorkload& workload, std::uint64_t tokens) {
    if (tokens == 0 || tokens > max_prompt_tokens) throw bad_input("the tokens are out of range");
    const KvShare share = workload.share(KvRole::decode, tokens);
    require_memory("the pool", {share.pool_bytes()});
    return share;
  }

  void receive(const std::string& url, RoomId room) {
    receiver_.stage(room, {url, room, share_.tokens, KvPages{cache_.pages()}});
    side_.reply();
    KvSettled settled;
    while (settled.ended.empty()) {
      side_.await(receiver_);
      settled = receiver_.settle(receiver_.poll());
    }
    require_landed(settled.ended.front().outcome);
  }

  BenchSide& side_;
  KvShare share_;
  PagedCache cache_;
  KvReceiver receiver_;
};

void serve(BenchSide& side, const Message& job) {
  std::optional<Decode> decode;
  for (Message request = job; request.kind != "done"; request = side.receive()) {
    if (request.kind == "kv") {
      decode.emplace(side, request, kv_workload(request.text));
      side.reply();
    } else {
      decode->answer(request);
    }
  }
}

Record shape_of(const KvWorkload& workload, std::uint64_t tokens) {
  return {{"name", "workload", workload.name},
          {"pieces", "pieces", workload.pieces(tokens)},
          {"piece_size", "each", Bytes{workload.piece_size()}},
          {"bytes", "total", Bytes{workload.share(KvRole::decode, tokens).bytes()}}};
}

// Measures one workload.
class Prefill {
 public:
  Prefill(const KvOptions& options, const KvWorkload& workload, BenchSide& side, const std::string& url,
          RoomId& next_room)
      : side_(side),
        url_(url),
        next_room_(next_room),
        name_(workload.name),
        bytes_(workload.share(KvRole::decode, options.tokens).bytes()),
        cache_(side.engine, options.bench.memory, workload.share(KvRole::prefill, options.tokens)),
        sender_(side.engine, {.bootstrap = url, .layout = workload.pair_layout(cache_)}) {
    side_.call({"kv",
                {{"tokens", options.tokens}, {"memory", static_cast<std::uint64_t>(options.bench.memory)}},
                workload.name});
    contiguous_.add(cache_.pool().region(), side_.other().region("pages"), Copy{0, 0, bytes_});
  }

  BenchResult run(Progress& progress) {
    progress.show(name_ + ": warming up");
    fill_pattern(cache_.pool().bytes().first(bytes_), contiguous_seed);
    write_contiguous();
    bool verified = side_.call({"check_contiguous"}).at("correct") != 0;
    cache_.fill();

    Rounds whole([&](std::uint64_t count, Samples& seconds) {
      for (; count > 0; --count) {
        send_whole(seconds);
        write_contiguous();
      }
    });
    whole.warm_up();
    inside_send_ = contiguous_seconds_ = Samples();
    verbs_work_ = {};
    for (int round = 1; round <= Rounds::total; ++round) {
      progress.show(fmt::format("{}: timing round {} of {}", name_, round, Rounds::total));
      whole.run_round();
    }
    const double median = whole.samples().median();
    Record fields = {{"median_seconds", "time", Seconds{median}},
                     {"bytes_per_second", "rate", rate_of(bytes_, median)},
                     {"contiguous_median_seconds", "one piece", Seconds{contiguous_seconds_.median()}},
                     {"ratio", "ratio", contiguous_seconds_.median() / median},
                     {"send_seconds", "in send()", Seconds{inside_send_.median()}}};

    const auto add_checked = [&](const std::string& step, const auto& measure) {
      progress.show(name_ + ": " + step);
      side_.call({"clear"});
      fields = joined(fields, measure());
      verified &= side_.call({"check"}).at("correct") != 0;
    };
    add_checked("checking every byte", [&] { return heap_use(); });
    add_checked("layer by layer", [&] { return layered_tail(median); });
    if (side_.other().transport() == Transport::verbs)
      fields = joined(fields, verbs_work_.each("transfer", whole.samples().count()));
    return {fields, verified};
  }

 private:
  // Returns once the receiver's ask is here, or the room has failed.
  KvChunk asked_chunk() {
    const RoomId room = next_room_++;
    if (!sender_.begin(room)) throw Error(Status::duplicate, "a room is already taken");
    side_.call({"ask", {{"room", room}}, url_});
    while (std::ranges::any_of(sender_.open_rooms(),
                               [](const OpenRoom& open) { return open.awaiting < Awaiting::data; })) {
      side_.deadline.check("waiting for the receiver to ask");
      std::ignore = side_.other().regions();  // A round trip, which throws if it has died.
    }
    return {room, {cache_.pages()}};
  }

  void conclude() {
    side_.await(sender_);
    for (const Concluded& room : sender_.concluded()) require_landed(room.outcome);
  }

  void send_whole(Samples& seconds) {
    const KvChunk chunk = asked_chunk();
    const EngineStats before = side_.engine.stats();
    seconds.time([&] {
      inside_send_.time([&] { sender_.send(chunk); });
      conclude();
    });
    verbs_work_.add(before, side_.engine.stats());
  }

  void write_contiguous() {
    side_.call({"status"});  // So that the other side is as awake as it is after asking.
    const TransferOptions limit{.timeout = side_.deadline.remaining()};
    contiguous_seconds_.time([&] { require_landed(side_.other().write(contiguous_, limit)); });
  }

  // Work that send() leaves for later would hide from the first figure, so the second watches to the end.
  Record heap_use() {
    const KvChunk chunk = asked_chunk();
    const std::uint64_t before = heap_in_use();
    sender_.send(chunk);
    const std::uint64_t after = std::max(before, heap_in_use());
    std::uint64_t peak = after;
    while (!sender_.wait(std::chrono::milliseconds(1)) && !side_.deadline.passed())
      peak = std::max(peak, heap_in_use());
    conclude();
    return {{"send_heap_bytes", "its heap", Bytes{after - before}},
            {"peak_heap_bytes", "peak heap", Bytes{peak - before}}};
  }

  // Compute is a sleep, because a GPU's leaves the CPU free.
  Record layered_tail(double whole_seconds) {
    const std::uint32_t layers = cache_.layout().total_layers;
    const std::chrono::duration<double> compute(compute_over_link * whole_seconds / layers);
    Samples tails;
    for (int run = 0; run < layered_runs; ++run) {
      KvChunk chunk = asked_chunk();
      Clock::time_point ready;
      for (std::uint32_t layer = 0; layer < layers; ++layer) {
        side_.deadline.check("sending layer by layer");
        std::this_thread::sleep_for(compute);
        chunk.layers = {layer, layer + 1};
        chunk.last = layer + 1 == layers;
        ready = Clock::now();
        sender_.send(chunk);
      }
      conclude();
      tails.add(seconds_since(ready));
    }
    return {{"tail_seconds", "tail", Seconds{tails.median()}},
            {"tail_percent", "tail, %", 100 * tails.median() / whole_seconds}};
  }

  BenchSide& side_;
  std::string url_;
  RoomId& next_room_;
  std::string name_;
  std::uint64_t bytes_;
  PagedCache cache_;
  KvSender sender_;
  Batch contiguous_;
  Samples inside_send_;
  Samples contiguous_seconds_;
  VerbsWork verbs_work_;
};

Record summary_of(const KvOptions& options) { return {{"tokens", "tokens", options.tokens}}; }

BenchResult drive(const KvOptions& options, BenchSide& side) {
  const BootstrapServer server(embedded_server(options.bench.run.engine));
  Progress progress;
  RoomId next_room = 1;
  BenchResult all{summary_of(options), true, "workloads"};
  for (const KvWorkload& workload : options.workloads()) {
    progress.show(workload.name + ": making the pools");
    const BenchResult one = Prefill(options, workload, side, server.url(), next_room).run(progress);
    all.list.push_back(joined(shape_of(workload, options.tokens), one.fields));
    all.list.back().push_back({"verified", "correct", one.verified});
    all.verified &= one.verified;
  }
  return all;
}

void list(const KvOptions& options) {
  Report report{summary_of(options), "workloads"};
  for (const KvWorkload& workload : options.workloads()) {
    report.list.push_back(
        joined(shape_of(workload, options.tokens), {{"description", "what it is", workload.description}}));
  }
  print(report, options.bench.run.json);
}

void run(const KvOptions& options, const Given& given) {
  if (options.list) return list(options);
  for (const KvWorkload& workload : options.workloads()) {
    if (options.bench.serve) break;  // Its sizes come from the driver.
    const auto pool_bytes = [&](KvRole role) { return workload.share(role, options.tokens).pool_bytes(); };
    require_memory(
        "the pools of " + workload.name,
        {pool_bytes(KvRole::prefill) + (options.bench.peer.empty() ? pool_bytes(KvRole::decode) : 0)});
  }
  run_bench({"kv", std::bind_front(drive, options), serve}, options.bench, given);
}

}  // namespace

Command bench_kv_command() {
  const auto options = std::make_shared<KvOptions>();
  const Flags own = {
      {.name = "--workload",
       .value = "NAME",
       .help = "Run this one; may be repeated (default: all)",
       .take = [&chosen = options->chosen](const std::string& name) { chosen.push_back(kv_workload(name)); },
       .repeats = true},
      {"--list", "", "Show the workloads and their pieces, and run nothing", into(options->list)},
      tokens_flag(options->tokens, "8192"),
  };
  return {
      .name = "kv",
      .summary = "Time real models' KV pages from a prefill rank to a decode rank",
      .details =
          "For each workload it times a prompt's scattered pages beside one piece of the same total (ratio\n"
          "is the pages' rate over that one's), the time and heap that send() takes, and the tail: from the\n"
          "last layer being ready until it has landed, when layers are sent as they are computed.\n\n"
          "One machine:  kvferry bench kv --transport tcp --workload 70b --workload 70b-tp4-tp8\n"
          "Two hosts:    kvferry bench kv --serve --listen 0.0.0.0:9000\n"
          "              kvferry bench kv --peer HOST:9000 --listen 0.0.0.0",
      .flags = joined(own, bench_flags(options->bench)),
      .run = [options](const Given& given) { run(*options, given); },
  };
}

}  // namespace kvferry::tools
