#include "engine/fanout/tier.hpp"

#include <numeric>
#include <random>

#include "kvferry/gpu.hpp"

namespace kvferry::test {
namespace {

std::size_t block_at(const Shape& shape, std::size_t layer, std::size_t half, std::size_t block) {
  return ((layer * shape.halves() + half) * shape.blocks + block) * shape.block_bytes;
}

std::size_t head_at(const Shape& shape, std::size_t token, std::size_t head) {
  return shape.order == KvOrder::token_major ? token * shape.heads() + head
                                             : head * Shape::block_tokens + token;
}

void fill_block(std::span<std::byte> block, const Shape& shape, const Origin& origin, std::size_t offset) {
  const std::size_t head_bytes = shape.block_bytes / Shape::block_tokens / shape.heads();
  for (std::size_t token = 0; token < Shape::block_tokens; ++token) {
    for (std::size_t head = 0; head < shape.heads(); ++head) {
      fill(block.subspan(head_at(shape, token, head) * head_bytes, head_bytes), origin.seed,
           offset + head_at(origin.shape, token, head) * head_bytes);
    }
  }
}

}  // namespace

Store::Store(Rank& rank, std::size_t size, Memory memory) {
  if (memory == Memory::pageable || !rank.gpu) {
    pageable_.resize(size);
  } else {
    other_ = memory == Memory::pinned ? allocate_pinned_memory(*rank.gpu, size)
                                      : allocate_gpu_memory(*rank.gpu, size);
  }
  region = rank.engine.register_memory(pageable_.empty() ? other_.data() : pageable_.data(), size);
  Bytes guards(size);
  wipe(guards);
  copy_memory(region.bytes(), guards);
}

void Store::fill(std::uint64_t seed) {
  Bytes pattern(region.size());
  test::fill(pattern, seed);
  copy_memory(region.bytes(), pattern);
}

Bytes Store::read() const {
  Bytes bytes(region.size());
  copy_memory(bytes, region.bytes());
  return bytes;
}

Blocks scattered(std::uint32_t count, unsigned seed) {
  Blocks blocks(std::size_t{2} * count);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::shuffle(blocks, std::mt19937(seed));
  blocks.resize(count);
  return blocks;
}

KvLayout Shape::layout(LocalRegion region, std::uint32_t tp_size, std::uint32_t tp_rank) const {
  KvLayout made{"model", layers, 0, layers, tp_size, tp_rank};
  const KvPart part{.heads = latent ? 1 : heads() * tp_size,
                    .head_size = block_bytes / block_tokens / heads() / 2,
                    .page_tokens = block_tokens,
                    .pages = blocks};
  made.cache = arranged(part, made, order, latent ? KvPacking::single : KvPacking::apart, {&region, 1});
  return made;
}

Tier::Tier(Rank& rank, const std::string& name, const Shape& of, Memory memory)
    : Store(rank, of.bytes(), memory), shape(of), layout(of.layout(region, rank.node.size, rank.number)) {
  rank.group->register_cache(name, layout);
}

bool Tier::holds_only(const Blocks& blocks, const Origin& origin) const {
  Bytes expected(shape.bytes());
  wipe(expected);
  const LayerRange layers = origin.layers.value_or(LayerRange{0, shape.layers});
  for (std::size_t layer = layers.first; layer < layers.end; ++layer) {
    for (std::size_t half = 0; half < shape.halves(); ++half) {
      for (std::size_t i = 0; i < blocks.size(); ++i) {
        fill_block(std::span(expected).subspan(block_at(shape, layer, half, blocks[i])), shape, origin,
                   block_at(origin.shape, layer, half, origin.blocks[i]));
      }
    }
  }
  return same(expected, read());
}

Broadcast Trial::broadcast(const Rank& rank) const {
  const std::uint32_t count = shape.blocks / 2;
  return {root, "kv", scattered(count, 0), "kv", scattered(count, 1 + rank.number), layers};
}

bool Trial::landed_in(const Tier& tier, const Rank& rank) const {
  if (rank.number == root) return holds(tier.read(), 1);
  const Broadcast sent = broadcast(rank);
  return tier.holds_only(sent.destination_blocks, {shape, 1, sent.source_blocks, layers});
}

void Trial::run(Rank& rank, Here here) const {
  Tier tier(rank, "kv", shape, memory);
  if (rank.number == root) tier.fill(1);
  const GroupCompletion completion = rank.group->broadcast(broadcast(rank));
  expect(completion.wait(), Status::landed, {}, here);
  expect(!completion.memory_held() && landed_in(tier, rank), here);
}

}  // namespace kvferry::test
