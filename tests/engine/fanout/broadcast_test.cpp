#include <deque>

#include "engine/fanout/tier.hpp"

// Forming a group takes seconds on a real GPU, so a case makes many calls on one.
namespace kvferry::test {
namespace {

void between_tiers(Rank& rank, Memory source_memory, Memory destination_memory, KvOrder order) {
  const Shape from{.layers = 3, .blocks = 10, .block_bytes = 64 << 10};
  const Shape to{.layers = 3, .blocks = 12, .block_bytes = 64 << 10, .order = order};
  Tier source(rank, "host", from, source_memory);
  const Tier destination(rank, "device", to, destination_memory);
  source.fill(5 + rank.number);
  const Broadcast broadcast{0, "host", scattered(5, 7), "device", scattered(5, rank.number)};
  expect(rank.group->broadcast(broadcast).wait(), Status::landed);
  expect(rank.number == 0
             ? untouched(destination.read())
             : destination.holds_only(broadcast.destination_blocks, {from, 5, broadcast.source_blocks}));
}

void from_every_root_at_once(Rank& rank) {
  const Shape shape;
  Tier own(rank, "own", shape);
  own.fill(rank.number);
  std::deque<Tier> copies;
  while (copies.size() < rank.node.size) copies.emplace_back(rank, std::to_string(copies.size()), shape);
  std::vector<GroupCompletion> open;
  open.reserve(rank.node.size);
  for (std::uint32_t root = 0; root < rank.node.size; ++root)
    open.push_back(rank.group->broadcast({root, "own", {1, 6}, std::to_string(root), {7, 0}}));
  for (std::uint32_t root = rank.node.size; root-- > 0;) {
    expect(eventually([&] { return open[root].poll().has_value(); }));
    expect(open[root].wait(), Status::landed);
    expect(root == rank.number || copies[root].holds_only({7, 0}, {shape, root, {1, 6}}));
  }
}

TEST_CASE("a broadcast writes its blocks and layers on every other rank, and nothing else", "[transports]") {
  run(EACH_NODE(), [](Rank& rank) {
    const Group& group = rank.form();
    expect(group.rank() == rank.number && group.size() == rank.node.size);
    const std::uint32_t last = rank.node.size - 1;
    Trial{{.layers = 1, .blocks = 2, .block_bytes = 1 << 20, .latent = true}}.run(rank);
    Trial{{.layers = 2, .blocks = 2, .block_bytes = 256 << 10}}.run(rank);  // Four regions.
    Trial{.layers = LayerRange{1, 3}}.run(rank);
    Trial{.root = last}.run(rank);
    Trial{{.block_bytes = 48, .order = KvOrder::head_major}, last}.run(rank);
    Trial{.layers = LayerRange{2, 2}}.run(rank);
    from_every_root_at_once(rank);

    const Tier tier(rank, "kv", {});
    expect(rank.group->broadcast({0, "kv", {}, "kv", {}}).wait(), Status::landed);
    expect(untouched(tier.read()));
  });
}

TEST_CASE("a broadcast of 64 MiB lands") {
  Node node = EACH_NODE();
  node.size = std::min(node.size, 2U);
  run(node, [](Rank& rank) {
    rank.form();
    const Shape shape{.layers = 8, .blocks = 128, .block_bytes = 32 << 10};
    Tier tier(rank, "kv", shape);
    if (rank.number == 0) tier.fill(1);
    Blocks from(shape.blocks);
    for (std::uint32_t i = 0; i < shape.blocks; ++i) from[i] = i * 37 % shape.blocks;
    const Blocks to(from.rbegin(), from.rend());
    expect(rank.group->broadcast({0, "kv", from, "kv", to}).wait(), Status::landed);
    expect(rank.number == 0 || tier.holds_only(to, {shape, 1, from}));
  });
}

TEST_CASE("a broadcast goes between tiers of any memory and order", "[transports]") {
  run(EACH_NODE(), [](Rank& rank) {
    if (rank.config.nccl) rank.config.nccl->buffer_bytes = 700'000;  // So that steps end within blocks.
    rank.form();
    between_tiers(rank, Memory::usual, Memory::usual, KvOrder::head_major);
    between_tiers(rank, Memory::pinned, Memory::usual, KvOrder::token_major);
    between_tiers(rank, Memory::pageable, Memory::pinned, KvOrder::head_major);
    between_tiers(rank, Memory::usual, Memory::pageable, KvOrder::head_major);
  });
}

TEST_CASE("a call that is wrong, or differs between ranks, moves nothing and spares the group") {
  run(EACH_NODE(), [](Rank& rank) {
    Group& group = rank.form();
    Tier tier(rank, "kv", {});
    const Tier other(rank, "other", {.block_bytes = 2048});
    if (rank.number == 0) tier.fill(1);
    const Broadcast right{0, "kv", {1, 2}, "kv", {3, 4}};
    const auto with_last_rank = [&](auto change) {
      Broadcast broadcast = right;
      if (rank.last()) change(broadcast);
      return group.broadcast(broadcast).wait();
    };
    const auto refused = [&](auto change, Status status, const char* word, Here here = Here::current()) {
      const std::string culprit = "rank " + std::to_string(rank.node.size - 1);
      if (rank.last()) return expect(thrown_by([&] { with_last_rank(change); }), status, {word}, here);
      expect(with_last_rank(change), status, {culprit.c_str(), word}, here);
    };
    refused([](Broadcast& b) { b.source_blocks.pop_back(); }, Status::invalid_argument, "cannot pair");
    refused([](Broadcast& b) { b.destination = "none"; }, Status::invalid_argument, "'none'");
    refused([](Broadcast& b) { b.destination_blocks[1] = 8; }, Status::out_of_bounds, "8 blocks");
    refused([](Broadcast& b) { b.destination_blocks[1] = 3; }, Status::invalid_argument, "twice");
    refused([](Broadcast& b) { b.layers = {2, 5}; }, Status::invalid_argument, "layers 2 to 5");
    refused([](Broadcast& b) { b.root = 9; }, Status::invalid_argument, "no rank 9");
    expect(with_last_rank([](Broadcast& b) { b.root = 1; }), Status::mismatch, {"from rank 1"});
    expect(with_last_rank([](Broadcast& b) { b.layers = {0, 2}; }), Status::mismatch, {"0-3", "0-1"});
    expect(with_last_rank([](Broadcast& b) { b.destination = "other"; }), Status::mismatch);
    expect(with_last_rank([](Broadcast& b) { b.source_blocks = b.destination_blocks = {1}; }),
           Status::mismatch);
    expect(rank.last() ? thrown_by([&] { std::ignore = group.agree({}); }) : group.broadcast(right).wait(),
           Status::mismatch, {"agreement"});

    // Ranks that have learnt of two requests in opposite order.
    for (const std::uint64_t turn : {0, 1}) {
      Broadcast tagged = right;
      tagged.tag = rank.last() ? 1 - turn : turn;
      expect(group.broadcast(tagged).wait(), Status::mismatch, {"tag 0", "tag 1"});
    }

    expect(rank.number == 0 || (untouched(tier.read()) && untouched(other.read())));
    if (rank.last()) tier.region.reset();
    refused([](Broadcast&) {}, Status::out_of_bounds, "not registered");
    Trial().run(rank);
  });
}

}  // namespace
}  // namespace kvferry::test
