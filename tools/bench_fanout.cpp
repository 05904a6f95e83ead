// The driver is the root, and runs the bootstrap server.
#include <memory>

#include "commands.hpp"
#include "kit/baseline_nccl.hpp"
#include "kit/bench.hpp"
#include "kit/group.hpp"
#include "kit/paged_cache.hpp"
#include "kit/timing.hpp"
#include "kvferry/gpu.hpp"

namespace kvferry::tools {
namespace {

// As in Llama 3 8B: K or V of one page and layer is 32 KiB.
const KvModel model = KvModel::gqa(32, 8);

struct FanoutOptions {
  BenchOptions bench{};
  Placement placement{};
  std::optional<std::uint64_t> pages;
};

/// What both ranks must know.
struct Job {
  Placement placement;
  Memory memory;
  std::uint64_t pages;
  bool on_one_host;

  explicit Job(const FanoutOptions& options)
      : placement(options.placement),
        memory(options.bench.memory),
        pages(options.pages.value_or(placement.nccl ? 512 : 32)),
        on_one_host(options.bench.peer.empty()) {}
  explicit Job(const Message& message)
      : placement{message.at("on_gpu") != 0 ? Device::cuda : Device::cpu, message.at("nccl") != 0},
        memory(message.at("allocated") != 0 ? Memory::allocated : Memory::ordinary),
        pages(message.at("pages")),
        on_one_host(message.at("on_one_host") != 0) {}

  [[nodiscard]] Message message(const std::string& url) const {
    return {"fanout",
            {{"on_gpu", placement.device == Device::cuda},
             {"nccl", placement.nccl},
             {"allocated", memory == Memory::allocated},
             {"pages", pages},
             {"on_one_host", on_one_host}},
            url};
  }

  void check(std::uint64_t pools) const {
    placement.check();
    if (pages == 0 || pages > max_prompt_tokens / model.page_tokens)
      throw bad_input("--pages is out of range");
    require_memory("the pools", {share(0).pool_bytes(), pools});
  }

  [[nodiscard]] KvShare share(std::uint32_t rank) const {
    return {model, pages * model.page_tokens, {rank == 0 ? KvRole::prefill : KvRole::decode}};
  }
};

// What each rank does, step for step.
class Member {
 public:
  Member(BenchSide& side, const Job& job, std::uint32_t rank, const std::string& url)
      : side_(side),
        rank_(rank),
        home_(job.placement.device, rank, job.memory),
        cache(side.engine, home_, job.share(rank)),
        group_(side.engine,
               group_config(job.placement, {url, "bench", 2, rank, job.on_one_host}, home_, side.deadline)),
        broadcast_{0, "kv", cache.pages().pages, "kv", cache.pages().pages} {
    group_.register_cache("kv", cache.layout());
  }

  void join_plain_nccl(const PlainNccl::Id& id) {
    plain_.emplace(id, static_cast<int>(rank_), home_.gpu.value());
    const KvPart& part = cache.layout().cache;
    for (const KvLayer& layer : part.layers) {
      for (const KvBuffer& buffer : {layer.k, layer.v.value()}) {
        for (const std::uint32_t page : cache.pages().pages) {
          regions_.push_back(cache.pool().region().bytes().subspan(buffer.offset + page * part.page_stride,
                                                                   part.page_stride));
        }
      }
    }
  }

  // With NCCL, a root's own part can end before the other rank has its bytes, so both ways end by meeting.
  void fan_out() {
    require_landed(group_.broadcast(broadcast_).wait());
    if (plain_) std::ignore = group_.agree({});
  }
  void broadcast_each_region() {
    plain_.value().broadcast(regions_, side_.deadline);
    std::ignore = group_.agree({});
  }

 private:
  BenchSide& side_;
  const std::uint32_t rank_;
  const Home home_;

 public:
  const PagedCache cache;

 private:
  Group group_;
  const Broadcast broadcast_;
  std::optional<PlainNccl> plain_;
  std::vector<std::span<std::byte>> regions_;
};

void serve(BenchSide& side, const Message& first) {
  const Job job(first);
  job.check(1);
  side.reply();
  Member member(side, job, 1, first.text);
  for (Message request = side.receive(); request.kind != "done"; request = side.receive()) {
    if (request.kind == "check") {
      const bool correct = member.cache.holds_only_prompt();
      clear(member.cache.pool().bytes());
      member.cache.pool().upload();
      side.reply({{"correct", correct}});
      continue;
    }
    side.reply();
    if (request.kind == "nccl") {
      PlainNccl::Id id{};
      for (std::size_t i = 0; i < id.size(); ++i) id.at(i) = request.at(std::to_string(i));
      member.join_plain_nccl(id);
      continue;
    }
    for (std::uint64_t left = request.at("count"); left > 0; --left)
      request.kind == "regions" ? member.broadcast_each_region() : member.fan_out();
  }
}

void start_plain_nccl(BenchSide& side, Member& root) {
  const PlainNccl::Id id = PlainNccl::make_id();
  Message invitation{"nccl"};
  for (std::size_t i = 0; i < id.size(); ++i) invitation.numbers[std::to_string(i)] = id.at(i);
  side.call(invitation);
  root.join_plain_nccl(id);
}

Batch same_pages(BenchSide& side, const PagedCache& cache, const Job& job) {
  const RemoteRegion theirs = side.other().region("pages");
  const std::uint64_t stride = cache.layout().cache.page_stride;
  std::vector<PageField> fields;
  for (const KvLayer& layer : cache.layout().cache.layers) {
    for (const KvBuffer& buffer : {layer.k, layer.v.value()})
      fields.push_back({buffer.region, theirs, buffer.offset, buffer.offset, stride, stride, stride});
  }
  return Batch().add_pages(cache.pages().pages, draw_pages(job.share(1)).pages, fields);
}

BenchResult drive(const FanoutOptions& options, BenchSide& side) {
  const Job job(options);
  const BootstrapServer server(embedded_server(options.bench.run.engine));
  Progress progress;
  progress.show("forming the group");
  side.call(job.message(server.url()));
  Member root(side, job, 0, server.url());
  root.cache.fill();
  const bool nccl = job.placement.nccl;
  if (nccl) start_plain_nccl(side, root);
  const Batch batch = same_pages(side, root.cache, job);

  const Rounds::Repeat fan_out = [&](std::uint64_t count, Samples& seconds) {
    side.call({"broadcasts", {{"count", count}}});
    for (; count > 0; --count) seconds.time([&] { root.fan_out(); });
  };
  const Rounds::Repeat baseline = [&](std::uint64_t count, Samples& seconds) {
    side.call({"regions", {{"count", nccl ? count : 0}}});
    for (; count > 0; --count) {
      const TransferOptions limit{.timeout = side.deadline.remaining()};
      seconds.time(
          [&] { nccl ? root.broadcast_each_region() : require_landed(side.other().write(batch, limit)); });
    }
  };
  progress.show("checking every byte");
  bool verified = true;
  for (const Rounds::Repeat& way : {fan_out, baseline}) {
    Samples unused;
    way(1, unused);
    verified &= side.call({"check"}).at("correct") != 0;
  }
  Rounds ours(fan_out);
  Rounds theirs(baseline);
  ours.warm_up();
  theirs.warm_up();
  for (int round = 1; round <= Rounds::total; ++round) {
    progress.show(fmt::format("timing round {} of {}", round, Rounds::total));
    ours.run_round();
    theirs.run_round();
  }

  const std::uint64_t bytes = job.share(0).bytes();
  const std::uint64_t regions = job.pages * model.layers * model.tensors();
  const double median = ours.samples().median();
  const bool one_gpu = job.placement.device == Device::cuda && job.on_one_host && gpu_count() == 1;
  return {{{"device", "device", std::string(name_of(job.placement.device))},
           {"ranks_share_a_gpu", "ranks share a GPU", one_gpu},
           {"fanout", "fan-out by", job.placement.back_end()},
           {"pieces", "pieces", regions},
           {"piece_size", "each", Bytes{bytes / regions}},
           {"bytes", "total", Bytes{bytes}},
           {"median_seconds", "time", Seconds{median}},
           {"bytes_per_second", "rate", rate_of(bytes, median)},
           {"baseline_method", "baseline", std::string(nccl ? "a broadcast a piece" : "one-sided write")},
           {"baseline_median_seconds", "baseline's time", Seconds{theirs.samples().median()}},
           {"ratio", "ratio", theirs.samples().median() / median}},
          verified};
}

}  // namespace

Command bench_fanout_command() {
  const auto options = std::make_shared<FanoutOptions>();
  const Flags own = {
      {"--pages", "N", "Pages, each 64 pieces of 32 KiB (default: 32, or 512 with --nccl)",
       into(options->pages, between<std::uint64_t>(1, max_prompt_tokens / model.page_tokens))}};
  const auto run = [options](const Given& given) {
    if (!options->bench.serve) Job(*options).check(options->bench.sides_here());
    run_bench({"fanout", std::bind_front(drive, *options), serve}, options->bench, given);
  };
  return {
      .name = "fanout",
      .summary = "Time a broadcast of scattered KV pages to one other rank",
      .details =
          "The baseline is a one-sided write of the same pages or, with --nccl, one group with an\n"
          "ncclBroadcast for each piece. The ratio is the broadcast's rate over the baseline's.\n\n"
          "Host memory:  kvferry bench fanout --transport shm\n"
          "GPUs:         kvferry bench fanout --device cuda --nccl",
      .flags = joined(joined(own, placement_flags(options->placement)), bench_flags(options->bench)),
      .run = run,
  };
}

}  // namespace kvferry::tools
