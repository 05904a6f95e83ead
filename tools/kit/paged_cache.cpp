#include "kit/paged_cache.hpp"

#include <algorithm>
#include <random>

#include "kvferry/embedding.hpp"

namespace kvferry::tools {
namespace {

constexpr std::uint64_t background_seed = ~std::uint64_t{0};

KvLayout layout_of(const KvShare& share, LocalRegion region) {
  const auto& [model, tokens, node, rank] = share;
  KvLayout layout{.total_layers = model.layers,
                  .first_layer = share.layers().first,
                  .end_layer = share.layers().end,
                  .tp_size = node.tp_size,
                  .tp_rank = rank % node.tp_size,
                  .pp_size = node.pp_size,
                  .pp_rank = rank / node.tp_size};
  layout.cache = arranged({.dtype = KvModel::dtype,
                           .heads = model.heads,
                           .head_size = model.head_size,
                           .page_tokens = model.page_tokens,
                           .pages = share.pool_pages()},
                          layout, model.order, model.packing, {&region, 1});
  return layout;
}

}  // namespace

// Decode's pool is prefill's backwards, so pages that follow each other in one never do in the other. Both
// must draw alike, which std::shuffle does not promise between hosts.
PageList draw_pages(const KvShare& share) {
  std::mt19937_64 random(share.tokens);
  std::vector<std::uint32_t> pages(share.pool_pages());
  for (std::uint32_t i = 0; i < pages.size(); ++i) {
    pages[i] = share.node.role == KvRole::prefill ? i : share.pool_pages() - 1 - i;
    std::swap(pages[i], pages[random() % (i + 1)]);
  }
  pages.resize(share.model.pages_for(share.tokens));
  return {std::move(pages), 0, share.tokens};
}

Flag tokens_flag(std::uint64_t& tokens, const std::string& preset) {
  return {"--tokens", "T", "Tokens in the prompt", into(tokens, between<std::uint64_t>(1, max_prompt_tokens)),
          preset};
}

LayerRange KvShare::layers() const {
  const Shard shard = shard_of(model.layers, node.pp_size, rank / node.tp_size);
  return {static_cast<std::uint32_t>(shard.start), static_cast<std::uint32_t>(shard.start + shard.count)};
}

std::uint64_t KvShare::bytes() const {
  return tokens * (layers().end - layers().first) * model.tensors() * heads().count * model.head_bytes();
}

std::uint32_t KvShare::pool_pages() const {
  return static_cast<std::uint32_t>(model.pages_for(tokens) * 9 / 8 + 1);
}

std::uint64_t KvShare::pool_bytes() const { return bytes() / tokens * model.page_tokens * pool_pages(); }

PagedCache::PagedCache(Engine& engine, const Home& home, const KvShare& share)
    : share_(share),
      pool_(engine, home, share.pool_bytes(), "pages"),
      layout_(layout_of(share, pool_.region())),
      pages_(draw_pages(share)) {}

// Gives each head of each token its bytes, and its pattern's seed and offset.
void PagedCache::for_each_head(const auto& visit) const {
  const KvPart& cache = layout_.cache;
  const HeadRange heads = share_.heads();
  const std::uint64_t size = share_.model.head_bytes();
  const auto visit_tensor = [&](const KvBuffer& buffer, std::uint64_t seed) {
    for (std::uint64_t token = 0; token < share_.tokens; ++token) {
      const std::uint64_t start = buffer.offset +
                                  pages_.pages[token / cache.page_tokens] * cache.page_stride +
                                  token % cache.page_tokens * cache.token_stride;
      for (std::uint64_t head = 0; head < heads.count; ++head) {
        visit(pool_.bytes().subspan(start + head * cache.head_stride, size), seed,
              (token * cache.heads + heads.first + head) * size);
      }
    }
  };
  for (const KvLayer& layer : cache.layers) {
    visit_tensor(layer.k, 2 * layer.layer);
    if (layer.v) visit_tensor(*layer.v, 2 * layer.layer + 1);
  }
}

void PagedCache::fill() const {
  fill_pattern(pool_.bytes(), background_seed);
  for_each_head(fill_pattern);
  pool_.upload();
}

bool PagedCache::holds_prompt() const {
  pool_.download();
  bool correct = true;
  for_each_head([&](auto... head) { correct &= has_pattern(head...); });
  return correct;
}

// A pattern has no zeros, so counting them accounts for every other byte.
bool PagedCache::holds_only_prompt() const {
  if (!holds_prompt()) return false;
  const auto zeros = static_cast<std::uint64_t>(std::ranges::count(pool_.bytes(), std::byte{0}));
  return zeros == pool_.bytes().size() - share_.bytes();
}

}  // namespace kvferry::tools
