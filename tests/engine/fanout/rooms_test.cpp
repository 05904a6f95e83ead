// The sending node is a second engine beside rank 0.
#include "engine/fanout/tier.hpp"

namespace kvferry::test {
namespace {

constexpr std::uint32_t hidden = 24;
constexpr std::uint32_t levels = 3;
constexpr std::uint64_t row_bytes = std::uint64_t{hidden} * 2;
constexpr std::uint64_t most_rows = 64;
constexpr std::uint64_t slot_bytes = most_rows * row_bytes;

struct Encoder {
  explicit Encoder(const Rank& beside)
      : engine({.transport = beside.node.transport}), sender(engine, {beside.config.bootstrap}) {
    fill(source.bytes(), 1);
  }

  /// The rows are the pattern 1 from byte `room` on, and the deepstack rows from `slot_bytes` on.
  void send(RoomId room, std::uint64_t rows) {
    expect(sender.begin(room));
    sender.send(
        {room, source, room, rows, hidden, DType::bfloat16, DeepstackRows{source, slot_bytes, levels}});
  }

  Engine engine;
  Region source = engine.allocate(slot_bytes * (1 + levels));
  EmbeddingSender sender;
};

struct Prefill {
  explicit Prefill(Rank& of) : rank(of) {
    if (rank.number == 0) encoder.emplace(rank);
  }

  void stage(RoomId room, std::uint64_t rows) {
    const EmbeddingItem item{0, rank.config.bootstrap, room, rows};
    receiver.stage(room, {&item, 1});
  }

  /// Gives what was settled, in order, once so many requests have ended.
  Settled settle(std::size_t requests) {
    Settled all;
    expect(eventually([&] {
      const Settled more = rank.group->settle(receiver);
      all.items.insert(all.items.end(), more.items.begin(), more.items.end());
      all.ended.insert(all.ended.end(), more.ended.begin(), more.ended.end());
      return all.ended.size() == requests;
    }));
    return all;
  }

  void check_reassembly(const std::vector<LandedItem>& items) {
    const Store matrices(rank, items.size() * slot_bytes * (1 + levels));
    Bytes expected = matrices.read();
    std::vector<WholeItem> wholes;
    for (const LandedItem& item : items) {
      const std::uint64_t at = wholes.size() * slot_bytes * (1 + levels);
      wholes.push_back({item, matrices.region, at, matrices.region, at + slot_bytes});
      fill(std::span(expected).subspan(at, item.rows * row_bytes), 1, item.room);
      fill(std::span(expected).subspan(at + slot_bytes, item.rows * row_bytes * levels), 1, slot_bytes);
    }
    expect(rank.group->reassemble(config, wholes).wait(), Status::landed);
    expect(same(matrices.read(), expected));
  }

  Rank& rank;
  std::optional<Encoder> encoder;
  Store pool{rank, 4 * slot_bytes};
  Store deepstack_pool{rank, 4 * slot_bytes* levels};
  EmbeddingReceiverConfig config{.pool = {pool.region, slot_bytes},
                                 .hidden = hidden,
                                 .deepstack_pool = SlotPool{deepstack_pool.region, slot_bytes* levels},
                                 .tp_size = rank.node.size,
                                 .tp_rank = rank.number};
  EmbeddingReceiver receiver{rank.engine, config};
};

TEST_CASE("shards become the whole matrix on every rank, whatever order the ranks staged in",
          "[transports]") {
  run(EACH_NODE(), [](Rank& rank) {
    rank.form();
    Prefill prefill(rank);
    std::vector<std::pair<RoomId, std::uint64_t>> rooms{
        {1, 10}, {2, 1}, {3, most_rows}};  // One row: empty shards.
    if (rank.last()) std::ranges::reverse(rooms);
    for (const auto& [room, rows] : rooms) {
      prefill.stage(room, rows);
      if (prefill.encoder) prefill.encoder->send(room, rows);
    }
    const Settled settled = prefill.settle(rooms.size());
    for (const EndedRequest& ended : settled.ended) expect(ended.outcome, Status::landed);
    expect(settled.items.size() == rooms.size());
    prefill.check_reassembly(settled.items);
    prefill.check_reassembly({settled.items.front()});

    const Store small(rank, row_bytes - 1);
    const WholeItem cramped{settled.items.front(), small.region};
    expect(thrown_by([&] { std::ignore = rank.group->reassemble(prefill.config, {&cramped, 1}); }),
           Status::out_of_bounds, {"do not fit"});
    rank.meet();
  });
}

TEST_CASE("all ranks see the same outcomes in the same order, and which rank failed and why") {
  Node node = EACH_NODE();
  if (!node.nccl()) node.size = 4;
  run(node, [](Rank& rank) {
    Group& group = rank.form();
    Prefill prefill(rank);
    const auto stage_all = [&] {
      for (const RoomId room : {1, 2, 3}) prefill.stage(room, 8);
    };
    if (!rank.last()) stage_all();
    if (prefill.encoder) prefill.encoder->send(1, 8);
    for (int round = 0; round < 5; ++round) expect(group.settle(prefill.receiver).ended.empty());
    if (rank.last()) stage_all();
    expect(prefill.settle(1).ended.front().outcome, Status::landed);

    if (rank.number == 0) prefill.receiver.cancel(2);
    if (rank.last()) prefill.receiver.cancel(3);
    if (prefill.encoder) std::ignore = prefill.encoder->sender.begin(3);
    // The sender passes the failure on, so that by the time of the agreement it has failed on every rank.
    expect(eventually([&] { return prefill.receiver.poll().codes.back() == Poll::failed; }));
    const std::vector<EndedRequest> ended = prefill.settle(2).ended;
    const std::string last = "rank " + std::to_string(rank.node.size - 1) + ":";
    expect(ended[0].request == 2 && ended[1].request == 3);
    expect(ended[0].outcome, Status::cancelled, {"rank 0:"});
    expect(ended[1].outcome, Status::cancelled, {last.c_str()});

    prefill.stage(4, 8);
    if (prefill.encoder && prefill.encoder->sender.begin(4)) prefill.encoder->sender.fail(4, "no image");
    const Outcome senders = prefill.settle(1).ended.front().outcome;
    expect(senders, Status::failed, {"no image"});
    expect(!senders.reason.starts_with("rank"));

    const Poll mine =
        rank.last() ? Poll{{9, 7, 5}, {2, 0, 1}, {4, 0, 1}} : Poll{{5, 6, 7, 9}, {2, 2, 2, 2}, {3, 3, 3, 4}};
    const Agreement agreed = group.agree(mine);
    expect(agreed.poll.requests == std::vector<RequestId>{5, 7, 9} &&
           agreed.poll.codes == std::vector{1, 0, 2} && agreed.poll.landed == std::vector{1, 0, 4});
    expect(agreed.failed_ranks == std::vector<std::optional<std::uint32_t>>{{}, rank.node.size - 1, {}});
  });
}

constexpr Shape latents{.layers = 3, .blocks = 16, .block_bytes = 4608, .latent = true};

struct KvSource {
  explicit KvSource(const Rank& beside)
      : engine({.transport = beside.node.transport}),
        sender(engine, {.bootstrap = beside.config.bootstrap, .layout = latents.layout(cache)}) {
    fill(cache.bytes(), 1);
  }

  Engine engine;
  Region cache = engine.allocate(latents.bytes());
  KvSender sender;
};

Outcome outcome_of(Group& group, KvReceiver& receiver) {
  KvSettled settled;
  expect(eventually([&] { return !(settled = group.settle(receiver)).ended.empty(); }));
  return settled.ended.front().outcome;
}

TEST_CASE("replicated KV crosses the network once, and reaches every rank", "[transports]") {
  run(EACH_NODE(), [](Rank& rank) {
    Group& group = rank.form();
    std::optional<KvSource> source;
    if (rank.number == 0) source.emplace(rank);
    std::uint64_t bytes_due = 0;
    for (const std::uint32_t pages : {7, 1}) {  // One page leaves some ranks no share.
      const Tier tier(rank, "kv", latents);
      KvReceiver receiver(rank.engine, tier.layout);
      const Blocks from = scattered(pages, 0);
      const Blocks to = scattered(pages, 1 + rank.number);
      const KvRequest request{rank.config.bootstrap, pages, std::uint64_t{pages} * Shape::block_tokens,
                              KvPages{{to}}};
      receiver.stage(1, group.share_of("kv", request));
      if (source && source->sender.begin(request.room)) source->sender.send({request.room, {{from}}});
      expect(outcome_of(group, receiver), Status::landed);
      expect(group.replicate("kv", request, LayerRange{0, 1}).wait(), Status::landed);
      expect(group.replicate("kv", request, LayerRange{1, 3}).wait(), Status::landed);
      expect(tier.holds_only(to, {latents, 1, from}));
      if (!source) continue;
      expect(source->sender.wait(patience));
      expect(source->sender.concluded().at(0).outcome, Status::landed);
      bytes_due += std::uint64_t{pages} * latents.layers * latents.block_bytes;
      expect(source->engine.stats().bytes_written == bytes_due);
    }

    const Tier split(rank, "split", {});
    const KvRequest request{rank.config.bootstrap, 99, 4, KvPages{{{0}}}};
    expect(thrown_by([&] { std::ignore = group.share_of("split", request); }), Status::invalid_argument,
           {"different heads"});
    const Tier tier(rank, "kv", latents);
    KvReceiver receiver(rank.engine, tier.layout);
    receiver.stage(1, group.share_of("kv", request));
    if (rank.number == 1) receiver.cancel(1);
    expect(outcome_of(group, receiver), Status::cancelled, {"rank 1:"});
  });
}

}  // namespace
}  // namespace kvferry::test
