#include <algorithm>

#include "commands.hpp"
#include "kit/demo.hpp"
#include "kit/group.hpp"
#include "kit/options.hpp"
#include "kit/paged_cache.hpp"
#include "kit/report.hpp"

namespace kvferry::tools {
namespace {

constexpr RoomId room = 1;
constexpr std::uint32_t max_ranks = 64;

using tools::name_of;

std::string name_of(KvRole role) { return role == KvRole::prefill ? "prefill" : "decode"; }

struct DemoOptions {
  RunOptions run{};
  std::uint32_t prefill_tp = 0;
  std::optional<std::uint32_t> prefill_pp;
  KvNode decode{KvRole::decode};
  std::uint32_t layers = 0;
  std::uint32_t kv_heads = 0;
  std::uint64_t tokens = 0;
  bool mla = false;
  Placement placement{};

  [[nodiscard]] KvNode prefill() const {
    return {KvRole::prefill, prefill_tp, prefill_pp.value_or(std::min(2U, layers))};
  }
  [[nodiscard]] KvModel model() const { return mla ? KvModel::mla(layers) : KvModel::gqa(layers, kv_heads); }
  /// Then the pages cross the network once, and each decode stage fans them out.
  [[nodiscard]] bool replicated() const { return model().heads == 1 && decode.tp_size > 1; }
  [[nodiscard]] KvShare share(const KvNode& node, std::uint64_t rank) const {
    return {model(), tokens, node, static_cast<std::uint32_t>(rank)};
  }
};

Flags job_flags(DemoOptions& options) {
  const auto size = between(1U, max_ranks);
  const Flags own = {
      {"--prefill-tp", "N", "Prefill's TP size", into(options.prefill_tp, size), "2"},
      {"--prefill-pp", "N", "Prefill's PP size (default: 2, or 1 for one layer)",
       into(options.prefill_pp, size)},
      {"--decode-tp", "N", "Decode's TP size", into(options.decode.tp_size, size), "4"},
      {"--decode-pp", "N", "Decode's PP size", into(options.decode.pp_size, size), "1"},
      {"--layers", "L", "Layers in the model", into(options.layers, between(1U, 4096U)), "9"},
      {"--kv-heads", "H", "KV heads in a layer", into(options.kv_heads, between(1U, 1024U)), "8"},
      tokens_flag(options.tokens, "1000"),
      {"--mla", "", "One latent for all heads, which every TP rank holds", into(options.mla)},
  };
  return joined(own, placement_flags(options.placement));
}

// Stands for the first token and its log-probabilities. It takes one row of a pool, another on each side.
// It stays in host memory, so with a cache on a GPU one chunk has both kinds.
class AuxRow {
 public:
  static constexpr std::uint32_t bytes = 64;

  AuxRow(Engine& engine, KvRole role)
      : pool_(engine, Memory::ordinary, rows * bytes, name), row_(role == KvRole::prefill ? 1 : 2) {}

  [[nodiscard]] KvLayout added_to(KvLayout layout) const {
    layout.extras.push_back({.name = name,
                             .dtype = DType::float32,
                             .head_size = bytes / sizeof(float),
                             .pages = rows,
                             .page_stride = bytes,
                             .layers = {{KvLayer::none, {pool_.region()}}}});
    return layout;
  }
  [[nodiscard]] ExtraPages pages() const { return {name, {{row_}}}; }

  void fill() const {
    fill_pattern(pool_.bytes(), ~seed);
    fill_pattern(row(), seed);
  }

  [[nodiscard]] bool holds_only_row() const {
    return has_pattern(row(), seed) && is_clear(pool_.bytes().first(row_ * bytes)) &&
           is_clear(pool_.bytes().subspan((row_ + 1) * bytes));
  }

 private:
  static constexpr const char* name = "aux";
  static constexpr std::uint32_t rows = 4;
  static constexpr std::uint64_t seed = KvLayer::none;

  [[nodiscard]] std::span<std::byte> row() const { return pool_.bytes().subspan(row_ * bytes, bytes); }

  Pool pool_;
  std::uint32_t row_;
};

// What a rank of either node starts with.
struct Rank {
  Rank(const DemoOptions& options, const KvNode& node, const Deadline& deadline, const Message& start)
      : url(start.text),
        share(options.share(node, start.at("rank"))),
        engine(engine_config(options.run, deadline)),
        home(options.placement.device, share.rank),
        cache(engine, home, share),
        aux(engine, node.role),
        layout(aux.added_to(cache.layout())) {}

  const std::string url;
  const KvShare share;
  Engine engine;
  const Home home;
  const PagedCache cache;
  const AuxRow aux;
  const KvLayout layout;
};

Clock::time_point start_with_other_ranks(Channel& parent) {
  parent.send({"ready"});
  parent.receive("go");
  return Clock::now();
}

struct RankResult {
  Transport transport = Transport::automatic;
  Clock::duration time{};
  std::uint64_t bytes = 0;
  bool correct = false;
  std::uint64_t fanout_bytes = 0;
};

void finish(Channel& parent, const Engine& engine, const RankResult& result) {
  parent.send({"result",
               {{"nanoseconds", std::chrono::nanoseconds(result.time).count()},
                {"bytes", result.bytes},
                {"fanout_bytes", result.fanout_bytes},
                {"correct", result.correct}},
               std::string(to_string(carrier(engine, result.transport)))});
  parent.receive("done");
}

void prefill_rank(const DemoOptions& options, const Deadline& deadline, Channel& parent) {
  Rank rank(options, options.prefill(), deadline, parent.receive("start"));
  rank.cache.fill();
  rank.aux.fill();
  KvSender sender(rank.engine, {.bootstrap = rank.url, .layout = rank.layout});
  if (!sender.begin(room)) throw Error(Status::duplicate, "the room is already taken");
  const Clock::time_point start = start_with_other_ranks(parent);

  const LayerRange layers = rank.share.layers();
  for (std::uint32_t layer = layers.first; layer < layers.end; ++layer) {
    KvChunk chunk{room, {rank.cache.pages()}, LayerRange{layer, layer + 1}, layer + 1 == layers.end};
    if (layer + 1 == options.layers) chunk.pages.extras = {rank.aux.pages()};
    sender.send(chunk);
  }
  while (!sender.wait(deadline.with_grace().remaining())) deadline.with_grace().check("sending");
  const Clock::duration time = Clock::now() - start;
  const Concluded concluded = sender.concluded().at(0);
  require_landed(concluded.outcome);
  finish(parent, rank.engine,
         {concluded.transport, time, rank.engine.stats().bytes_written, rank.cache.holds_prompt()});
}

void decode_rank(const DemoOptions& options, const Deadline& deadline, Channel& parent) {
  Rank rank(options, options.decode, deadline, parent.receive("start"));
  KvReceiver receiver(rank.engine, rank.layout);
  const KvRequest whole{rank.url, room, options.tokens, KvPages{rank.cache.pages(), {rank.aux.pages()}}};
  std::optional<Group> group;
  if (options.replicated()) {
    const Seat seat{rank.url, fmt::format("stage {}", rank.layout.pp_rank), rank.layout.tp_size,
                    rank.layout.tp_rank};
    group.emplace(rank.engine, group_config(options.placement, seat, rank.home, deadline));
    group->register_cache("kv", rank.layout);
  }
  const KvRequest own = group ? group->share_of("kv", whole) : whole;
  receiver.stage(demo_request, own);
  const Clock::time_point start = start_with_other_ranks(parent);

  Transport transport = Transport::automatic;
  settle_through(parent, receiver, [&](const KvSettled& settled) {
    for (const EndedKvRequest& ended : settled.ended) transport = ended.transport;
  });
  if (group) require_landed(group->replicate("kv", whole).wait());
  const Clock::duration time = Clock::now() - start;
  const PageList& pages = own.pages.value().cache;
  const std::uint64_t bytes =
      rank.share.bytes() / options.tokens * (pages.end_token.value() - pages.first_token);
  const bool correct = rank.cache.holds_only_prompt() && rank.aux.holds_only_row();
  finish(parent, rank.engine, {transport, time, bytes, correct, rank.share.bytes() - bytes});
}

void check_sizes(const DemoOptions& options) {
  const std::uint32_t heads = options.model().heads;
  std::uint64_t pool_bytes = 0;
  for (const KvNode& node : {options.prefill(), options.decode}) {
    const std::string role = name_of(node.role);
    if (heads % node.tp_size != 0 && node.tp_size % heads != 0) {
      throw bad_input("--kv-heads {} cannot be spread over --{}-tp {}: one must divide the other", heads,
                      role, node.tp_size);
    }
    if (node.pp_size > options.layers) {
      throw bad_input("--{}-pp {} needs a layer for each stage, but --layers is {}", role, node.pp_size,
                      options.layers);
    }
    if (node.ranks() > max_ranks) {
      throw bad_input("--{0}-tp x --{0}-pp is {1} processes, and the limit is {2}", role, node.ranks(),
                      max_ranks);
    }
    for (std::uint32_t rank = 0; rank < node.ranks(); ++rank)
      pool_bytes += options.share(node, rank).pool_bytes();
  }
  require_memory("the demo's pools", {pool_bytes});
}

// The parent's view of one node.
struct Processes {
  KvNode node;
  std::deque<Child> ranks{};
  std::map<std::uint32_t, Message> results{};

  /// Throws Error if a rank has failed.
  void take_results(bool wait) {
    for (std::uint32_t rank = 0; rank < ranks.size(); ++rank) {
      if (!results.contains(rank) && (wait || ranks[rank].has_news()))
        results[rank] = ranks[rank].receive("result");
    }
  }
};

// A request that has failed goes on being reduced, until a rank says why.
void reduce_polls(Processes& prefill, Processes& decode, const Deadline& deadline) {
  Progress progress;
  for (std::int32_t code = Poll::receiving; code != Poll::complete;) {
    deadline.with_grace().check("waiting for the pages to land");
    prefill.take_results(false);
    const Poll agreed = reduce_once(decode.ranks);
    code = agreed.codes.front();
    if (code != Poll::failed)
      progress.show(fmt::format("{} layers have landed on every decode rank", agreed.landed.front()));
  }
}

double seconds_of(const Message& result) {
  return seconds_in(std::chrono::nanoseconds(result.at("nanoseconds")));
}

Record rank_record(const KvShare& share, const Message& result) {
  const LayerRange layers = share.layers();
  return {{"role", "node", name_of(share.node.role)},
          {"rank", "rank", std::uint64_t{share.rank}},
          {"first_layer", "first layer", std::uint64_t{layers.first}},
          {"layer_count", "layers", std::uint64_t{layers.end - layers.first}},
          {"first_head", "first head", std::uint64_t{share.heads().first}},
          {"head_count", "heads", std::uint64_t{share.heads().count}},
          {"bytes", "moved", Bytes{result.at("bytes")}},
          {"fanout_bytes", "by fan-out", Bytes{result.at("fanout_bytes")}},
          {"transport", "transport", result.text},
          {"seconds", "time", Seconds{seconds_of(result)}},
          {"verified", "correct", result.at("correct") != 0}};
}

void report(const DemoOptions& options, const Processes& prefill, const Processes& decode) {
  std::vector<Record> ranks;
  bool verified = true;
  for (const Processes* processes : {&prefill, &decode}) {
    for (const auto& [rank, result] : processes->results) {
      ranks.push_back(rank_record(options.share(processes->node, rank), result));
      verified &= result.at("correct") != 0;
    }
  }
  std::uint64_t bytes = 0;
  double seconds = 0;
  std::uint64_t fanout_bytes = 0;
  for (const auto& [rank, result] : decode.results) {
    bytes += result.at("bytes");
    fanout_bytes += result.at("fanout_bytes");
  }
  for (const auto& [rank, result] : prefill.results) seconds = std::max(seconds, seconds_of(result));
  const KvModel model = options.model();
  const Record summary = {
      {"layers", "layers", std::uint64_t{model.layers}},
      {"kv_heads", "KV heads", std::uint64_t{model.heads}},
      {"head_size", "head size", std::uint64_t{model.head_size}},
      {"mla", "MLA", options.mla},
      {"tokens", "tokens", options.tokens},
      {"page_tokens", "tokens in a page", std::uint64_t{model.page_tokens}},
      {"aux_bytes", "aux row", Bytes{AuxRow::bytes}},
      {"device", "device", std::string(name_of(options.placement.device))},
      {"transport", "transport", decode.results.at(0).text},
      {"bytes", "KV from prefill", Bytes{bytes}},
      {"seconds", "time, with connecting", Seconds{seconds}},
      {"bytes_per_second", "rate", rate_of(bytes, seconds)},
      {"fanout", "fan-out by", options.replicated() ? options.placement.back_end() : "none"},
      {"fanout_bytes", "KV by fan-out", Bytes{fanout_bytes}}};
  print_verified({summary, "ranks", ranks}, verified, options.run.json);
}

void run(const DemoOptions& options, const Given& given) {
  const Deadline deadline(options.run.timeout);
  options.placement.check();
  if (options.placement.nccl && !options.replicated())
    throw bad_input("--nccl has nothing to fan out: it needs --mla, and a --decode-tp above 1");
  check_sizes(options);
  Child server("the bootstrap server", {"bootstrap", "--listen", "127.0.0.1:0"}, deadline);
  const std::string url = server.read_line();

  Processes prefill{options.prefill()};
  Processes decode{options.decode};
  std::vector<Child*> everyone;
  for (Processes* processes : {&prefill, &decode}) {
    DemoOptions unused;
    const std::string role = name_of(processes->node.role);
    const Arguments job = joined({"demo", "kv-" + role + "-rank"}, repeated(job_flags(unused), given));
    for (std::uint32_t rank = 0; rank < processes->node.ranks(); ++rank) {
      everyone.push_back(&processes->ranks.emplace_back(
          fmt::format("{} rank {}", role, rank), joined(job, child_arguments(options.run, given, deadline)),
          deadline));
      everyone.back()->send({"start", {{"rank", rank}}, url});
    }
    for (Child& rank : processes->ranks) rank.receive("ready");
  }
  for (Child* rank : everyone) rank->send({"go"});

  reduce_polls(prefill, decode, deadline);
  prefill.take_results(true);
  decode.take_results(true);
  for (Child* rank : everyone) rank->send({"done"});
  for (Child* rank : everyone) rank->finish();
  server.interrupt();
  server.finish();
  report(options, prefill, decode);
}

Flags demo_flags(DemoOptions& options) { return joined(job_flags(options), run_flags(options.run, "120")); }

}  // namespace

std::vector<Command> demo_kv_commands() {
  const auto options = std::make_shared<DemoOptions>();
  const Command demo = {
      .name = "kv",
      .summary = "Hand a prompt's KV pages from prefill ranks to decode ranks",
      .details =
          "It starts a bootstrap server and every rank as processes, sends shuffled pages layer by layer,\n"
          "and shows which rank has which layers and heads. The two nodes' sizes may differ. With\n"
          "--mla the pages cross once: each decode rank receives a share, and fans it out to the rest.\n\n"
          "Example: kvferry demo kv --prefill-tp 4 --prefill-pp 3 --decode-tp 2 --layers 32",
      .flags = demo_flags(*options),
      .run = [options](const Given& given) { run(*options, given); },
  };
  return {demo, rank_command("kv-prefill-rank", demo_flags, prefill_rank),
          rank_command("kv-decode-rank", demo_flags, decode_rank)};
}

}  // namespace kvferry::tools
