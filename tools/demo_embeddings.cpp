#include <algorithm>
#include <deque>
#include <memory>

#include "commands.hpp"
#include "kit/demo.hpp"
#include "kit/group.hpp"
#include "kit/item.hpp"
#include "kit/memory.hpp"
#include "kit/options.hpp"
#include "kit/process.hpp"
#include "kit/report.hpp"
#include "kvferry/kvferry.hpp"

namespace kvferry::tools {
namespace {

struct DemoOptions {
  RunOptions run{};
  Shape shape{};
  std::uint32_t items = 0;
  std::uint32_t tp_size = 0;
  std::optional<std::string> input;
  Placement placement{};
};

Flags job_flags(DemoOptions& options) {
  return joined(joined(shape_flags(options.shape, Shape{1024, 3584, DType::bfloat16}),
                       placement_flags(options.placement)),
                {{"--items", "K", "Items (images) in the request (default: 4, or 1 with --input)",
                  into(options.items, between(1U, 4096U))},
                 {"--tp", "N", "Prefill ranks", into(options.tp_size, between(1U, 64U)), "2"},
                 {"--input", "FILE", "Send this safetensors file instead of generated rows",
                  into(options.input, std::identity())}});
}

// What is sent, which every process can work out for itself. Item `i` goes through room `i`.
class Request {
 public:
  explicit Request(const DemoOptions& options) : layout{options.shape}, items(options.items) {
    if (options.input) layout = file_.emplace(*options.input).layout();
    if (items == 0) items = file_ ? 1 : 4;
  }

  void read(std::uint32_t item, std::uint64_t offset, std::span<std::byte> bytes) const {
    file_ ? file_->read(offset, bytes) : fill_pattern(bytes, item, offset);
  }

  [[nodiscard]] bool matches(std::uint32_t item, std::uint64_t offset,
                             std::span<const std::byte> bytes) const {
    std::vector<std::byte> expected(bytes.size());
    read(item, offset, expected);
    return std::ranges::equal(bytes, expected);
  }

  ItemLayout layout;
  std::uint32_t items;

 private:
  std::optional<ItemFile> file_;
};

void encode_rank(const DemoOptions& options, const Deadline& deadline, Channel& parent) {
  const Request request(options);
  const std::uint64_t item_bytes = request.layout.bytes();
  Engine engine(engine_config(options.run, deadline));
  const Pool source(engine, Home(options.placement.device, 0, Memory::allocated), item_bytes * request.items,
                    "embeddings");
  EmbeddingSender sender(engine, {.bootstrap = parent.receive("start").text});
  for (std::uint32_t item = 0; item < request.items; ++item) {
    request.read(item, 0, source.bytes().subspan(item * item_bytes, item_bytes));
    if (!sender.begin(item)) throw Error(Status::duplicate, "a room is already taken");
  }
  source.upload();
  parent.send({"ready"});
  parent.receive("go");

  Message timings{"sent"};
  for (std::uint32_t item = 0; item < request.items; ++item) {
    const Clock::time_point start = Clock::now();
    sender.send(request.layout.chunk(item, source.region(), item * item_bytes));
    while (!sender.wait(deadline.with_grace().remaining())) deadline.with_grace().check("sending");
    timings.numbers[std::to_string(item)] = std::chrono::nanoseconds(Clock::now() - start).count();
    for (const Concluded& room : sender.concluded()) require_landed(room.outcome);
  }
  parent.send(timings);
  parent.receive("done");
}

std::vector<LandedItem> settle_with_other_ranks(EmbeddingReceiver& receiver, Channel& parent) {
  std::vector<LandedItem> landed;
  settle_through(parent, receiver, [&](const Settled& settled) {
    landed.insert(landed.end(), settled.items.begin(), settled.items.end());
  });
  return landed;
}

// Every rank's copy of all the items, each with its deepstack rows behind it.
class Matrices {
 public:
  Matrices(Engine& engine, const Home& home, const Request& request, const GroupConfig& group)
      : request_(request),
        pool_(engine, home, request.layout.bytes() * request.items, "matrices"),
        group_(engine, group) {}

  Message reassemble(const EmbeddingReceiverConfig& config, const std::vector<LandedItem>& landed) {
    const std::uint64_t item_bytes = request_.layout.bytes();
    std::vector<WholeItem> wholes;
    for (const LandedItem& item : landed) {
      const std::uint64_t start = item.index * item_bytes;
      wholes.push_back({item, pool_.region(), start, pool_.region(), start + request_.layout.shape.bytes()});
    }
    const Clock::time_point start = Clock::now();
    require_landed(group_.reassemble(config, wholes).wait());
    const std::chrono::nanoseconds time = Clock::now() - start;
    pool_.download();
    bool correct = true;
    for (std::uint32_t item = 0; item < request_.items; ++item)
      correct &= request_.matches(item, 0, pool_.bytes().subspan(item * item_bytes, item_bytes));
    return {"whole", {{"nanoseconds", time.count()}, {"correct", correct}}};
  }

 private:
  const Request& request_;
  Pool pool_;
  Group group_;
};

void prefill_rank(const DemoOptions& options, const Deadline& deadline, Channel& parent) {
  const Request request(options);
  const auto& [shape, levels] = request.layout;
  const Message start = parent.receive("start");
  const auto rank = static_cast<std::uint32_t>(start.at("rank"));
  const Shard shard = shard_of(shape.rows, options.tp_size, rank);
  const std::uint64_t bytes = shard.count * shape.row_bytes();
  const std::uint64_t slot_bytes = shard_of(shape.rows, options.tp_size, 0).count * shape.row_bytes();

  Engine engine(engine_config(options.run, deadline));
  const Home home(options.placement.device, rank);
  const Pool pool(engine, home, slot_bytes * request.items, "slots");
  std::optional<Pool> deep_pool;
  EmbeddingReceiverConfig config{.pool = {pool.region(), slot_bytes},
                                 .hidden = shape.hidden,
                                 .dtype = shape.dtype,
                                 .tp_size = options.tp_size,
                                 .tp_rank = rank};
  if (levels > 0) {
    deep_pool.emplace(engine, home, slot_bytes * levels * request.items, "deepstack slots");
    config.deepstack_pool = SlotPool{deep_pool->region(), slot_bytes * levels};
  }
  EmbeddingReceiver receiver(engine, config);
  Matrices matrices(
      engine, home, request,
      group_config(options.placement, {start.text, "prefill", options.tp_size, rank}, home, deadline));
  std::vector<EmbeddingItem> items(request.items);
  for (std::uint32_t item = 0; item < request.items; ++item)
    items[item] = {item, start.text, item, shape.rows};
  receiver.stage(demo_request, items);
  parent.send({"ready"});

  const std::uint64_t offset = shard.start * shape.row_bytes();
  const std::vector<LandedItem> landed = settle_with_other_ranks(receiver, parent);
  const Message whole = matrices.reassemble(config, landed);
  pool.download();
  if (deep_pool) deep_pool->download();
  for (const LandedItem& item : landed) {
    const std::uint64_t place = item.slot.value_or(0) * slot_bytes;
    bool correct = Shard{item.row_start, item.row_count} == shard &&
                   request.matches(item.index, offset, pool.bytes().subspan(place, bytes));
    if (deep_pool) {
      correct &= request.matches(item.index, shape.bytes() + offset * levels,
                                 deep_pool->bytes().subspan(place * levels, bytes * levels));
    }
    parent.send({"landed",
                 {{"item", item.index},
                  {"row_start", item.row_start},
                  {"row_count", item.row_count},
                  {"correct", correct}},
                 std::string(to_string(carrier(engine, item.transport)))});
  }
  receiver.release(receiver.awaiting_release());
  parent.send(whole);
  parent.receive("done");
}

// Reduces the ranks' polls until the request has ended. Returns the encode rank's timings.
Message reduce_polls(Child& encoder, std::deque<Child>& ranks, std::uint32_t items,
                     const Deadline& deadline) {
  Progress progress;
  std::optional<Message> timings;
  for (std::int32_t code = Poll::receiving; code == Poll::receiving;) {
    deadline.with_grace().check("waiting for the rows to land");
    if (!timings && encoder.has_news()) timings = encoder.receive("sent");
    const Poll agreed = reduce_once(ranks);
    progress.show(fmt::format("{} of {} items have landed", agreed.landed.front(), items));
    code = agreed.codes.front();
  }
  return timings ? *timings : encoder.receive("sent");
}

struct Findings {
  std::vector<Record> shards;
  std::uint64_t bytes = 0;
  double seconds = 0;
  double fanout_seconds = 0;
  std::uint64_t whole_ranks = 0;
  std::string transport;
  bool verified = true;
};

Findings gather(const Request& request, std::deque<Child>& ranks, const Message& timings) {
  const auto& [shape, levels] = request.layout;
  Findings findings;
  for (std::uint64_t item = 0; item < request.items; ++item) {
    const double seconds = seconds_in(std::chrono::nanoseconds(timings.at(std::to_string(item))));
    findings.seconds += seconds;
    for (std::uint64_t rank = 0; rank < ranks.size(); ++rank) {
      const Message landed = ranks[rank].receive("landed");
      const std::uint64_t bytes = landed.at("row_count") * shape.row_bytes() * (1 + levels);
      const bool correct = landed.at("correct") != 0 && landed.at("item") == item;
      findings.bytes += bytes;
      findings.verified &= correct;
      if (rank == 0) findings.transport = landed.text;
      findings.shards.push_back({{"item", "item", item},
                                 {"rank", "prefill rank", rank},
                                 {"row_start", "first row", landed.at("row_start")},
                                 {"row_count", "rows", landed.at("row_count")},
                                 {"bytes", "size", Bytes{bytes}},
                                 {"transport", "transport", landed.text},
                                 {"item_seconds", "item's time", Seconds{seconds}},
                                 {"verified", "correct", correct}});
    }
  }
  for (Child& rank : ranks) {
    const Message whole = rank.receive("whole");
    findings.whole_ranks += whole.at("correct");
    findings.fanout_seconds =
        std::max(findings.fanout_seconds, seconds_in(std::chrono::nanoseconds(whole.at("nanoseconds"))));
  }
  findings.verified &= findings.whole_ranks == ranks.size();
  return findings;
}

void run(const DemoOptions& options, const Given& given) {
  const Deadline deadline(options.run.timeout);
  for (const char* flag : {"--rows", "--hidden", "--dtype"}) {
    if (options.input && given.contains(flag)) throw bad_input("{} and --input exclude each other", flag);
  }
  options.placement.check();
  const Request request(options);
  const auto& [shape, levels] = request.layout;
  // The source, the slots, and on each rank all items and a copy of one to compare with.
  require_memory("the demo's pools",
                 {shape.bytes(), 1 + levels, (2 + options.tp_size) * request.items + options.tp_size});

  DemoOptions unused;
  const auto arguments_of = [&](const std::string& role) {
    return joined(joined({"demo", role}, repeated(job_flags(unused), given)),
                  child_arguments(options.run, given, deadline));
  };
  Child server("the bootstrap server", {"bootstrap", "--listen", "127.0.0.1:0"}, deadline);
  const std::string url = server.read_line();
  Child encoder("the encode rank", arguments_of("encode-rank"), deadline);
  encoder.send({"start", {}, url});
  encoder.receive("ready");
  std::deque<Child> ranks;
  for (std::uint32_t rank = 0; rank < options.tp_size; ++rank) {
    ranks.emplace_back(fmt::format("prefill rank {}", rank), arguments_of("prefill-rank"), deadline);
    ranks.back().send({"start", {{"rank", rank}}, url});
  }
  for (Child& rank : ranks) rank.receive("ready");
  encoder.send({"go"});

  const Findings findings = gather(request, ranks, reduce_polls(encoder, ranks, request.items, deadline));
  for (Child& rank : ranks) rank.send({"done"});
  encoder.send({"done"});
  for (Child& rank : ranks) rank.finish();
  encoder.finish();
  server.interrupt();
  server.finish();

  const Record summary = {{"items", "items", std::uint64_t{request.items}},
                          {"rows", "rows in each", shape.rows},
                          {"hidden", "hidden", std::uint64_t{shape.hidden}},
                          {"dtype", "dtype", std::string(to_string(shape.dtype))},
                          {"deepstack_levels", "deepstack levels", std::uint64_t{levels}},
                          {"tp", "prefill ranks", std::uint64_t{options.tp_size}},
                          {"device", "device", std::string(name_of(options.placement.device))},
                          {"transport", "transport", findings.transport},
                          {"bytes", "moved", Bytes{findings.bytes}},
                          {"seconds", "time, with connecting", Seconds{findings.seconds}},
                          {"bytes_per_second", "rate", rate_of(findings.bytes, findings.seconds)},
                          {"fanout", "fan-out by", options.placement.back_end()},
                          {"whole_ranks", "ranks with every row", findings.whole_ranks},
                          {"fanout_seconds", "fan-out's time", Seconds{findings.fanout_seconds}}};
  print_verified({summary, "shards", findings.shards}, findings.verified, options.run.json);
}

Flags demo_flags(DemoOptions& options) { return joined(job_flags(options), run_flags(options.run, "120")); }

}  // namespace

std::vector<Command> demo_embeddings_commands() {
  const auto options = std::make_shared<DemoOptions>();
  const Command demo = {
      .name = "embeddings",
      .summary = "Hand embedding rows from an encode rank to prefill ranks",
      .details =
          "It starts a bootstrap server, an encode rank and the prefill ranks as processes, and shows\n"
          "which rank got which rows. Items go one after another, so the first pays for connecting. The\n"
          "prefill ranks then fan their shards out, until each has every row.\n\n"
          "Example: kvferry demo embeddings --tp 4 --input examples/dinov2-small.safetensors",
      .flags = demo_flags(*options),
      .run = [options](const Given& given) { run(*options, given); },
  };
  return {demo, rank_command("encode-rank", demo_flags, encode_rank),
          rank_command("prefill-rank", demo_flags, prefill_rank)};
}

}  // namespace kvferry::tools
