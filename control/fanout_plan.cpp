#include "control/fanout_plan.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "kvferry/batch.hpp"

namespace kvferry::fanout {
namespace {

using Blocks = std::span<const std::uint32_t>;

template <class... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(Status::invalid_argument, fmt::format(format, std::forward<Args>(args)...));
}

// Some layers of a named cache.
class Tier {
 public:
  Tier(const Caches& caches, const std::string& name, std::optional<LayerRange> layers)
      : name_(printable(name)), layers_(layers) {
    const auto found = caches.find(name);
    if (found == caches.end()) refuse("no cache is registered as '{}'", name_);
    layout_ = &found->second;
    if (layers && (layers->first > layers->end || layers->first < layout_->first_layer ||
                   layers->end > layout_->end_layer)) {
      refuse("layers {} to {} are not among the layers {} to {} of the cache '{}'", layers->first,
             layers->end, layout_->first_layer, layout_->end_layer, name_);
    }
    parts_.push_back(&layout_->cache);
    for (const KvPart& extra : layout_->extras) {
      if (extra.follows_cache) parts_.push_back(&extra);
    }
  }

  /// In the order part, layer, K or V, block, token and head, however the cache is laid out.
  [[nodiscard]] Pieces pieces(Blocks blocks) const {
    Pieces side;
    if (blocks.empty()) return side;
    if (blocks.size() > Batch::max_entries) {
      throw Error(Status::too_large, fmt::format("a fan-out takes at most {} blocks", Batch::max_entries));
    }
    const std::uint32_t highest = std::ranges::max(blocks);
    for (const KvPart* part : parts_) {
      if (highest >= part->pages) {
        throw Error(Status::out_of_bounds,
                    fmt::format("the cache '{}' has {} blocks, so none is {}", name_, part->pages, highest));
      }
      for (const KvLayer& layer : part->layers) {
        if (!wanted(layer)) continue;
        side.fields.push_back(field(*part, layer.k));
        if (layer.v) side.fields.push_back(field(*part, *layer.v));
      }
    }
    if (side.fields.empty()) return side;
    side.pages.assign(blocks.begin(), blocks.end());
    side.groups.push_back(
        {static_cast<std::uint32_t>(side.fields.size()), static_cast<std::uint32_t>(blocks.size())});
    return side;
  }

  [[nodiscard]] std::string shape() const {
    std::string text = fmt::format("model '{}'", printable(layout_->model));
    for (const KvPart* part : parts_) {
      text += fmt::format(", {} of {} x {} x {} {} in layers", printable(part->name), part->page_tokens,
                          heads(*part), part->head_size, to_string(part->dtype));
      text += layer_runs(*part);
    }
    return text;
  }

  [[nodiscard]] bool empty() const {
    return std::ranges::none_of(parts_, [&](const KvPart* part) {
      return std::ranges::any_of(part->layers, [&](const KvLayer& layer) { return wanted(layer); });
    });
  }

  /// The pages of a request whose KV is the same on every rank.
  [[nodiscard]] const PageList& replicated(const KvRequest& request) const {
    for (const KvPart* part : parts_) {
      if (heads(*part) != part->heads) refuse("the ranks hold different heads of the cache '{}'", name_);
    }
    if (!request.pages) refuse("a request without pages cannot be shared out");
    return request.pages->cache;
  }

  [[nodiscard]] std::uint64_t page_tokens() const { return layout_->cache.page_tokens; }

 private:
  [[nodiscard]] bool wanted(const KvLayer& layer) const {
    return !layers_ || (layers_->first <= layer.layer && layer.layer < layers_->end);
  }
  // Such as " 0-31 with V". Short, so that a refusal can quote both ranks in full.
  [[nodiscard]] std::string layer_runs(const KvPart& part) const {
    std::vector<std::pair<std::uint64_t, std::uint64_t>> runs;
    for (const KvLayer& layer : part.layers) {
      if (!wanted(layer)) continue;
      if (runs.empty() || runs.back().second + 1 != layer.layer) runs.emplace_back(layer.layer, 0);
      runs.back().second = layer.layer;
    }
    std::string text;
    for (const auto& [first, last] : runs) text += fmt::format(" {}-{}", first, last);
    return text + (!runs.empty() && part.layers.front().v ? " with V" : "");
  }
  [[nodiscard]] std::uint32_t heads(const KvPart& part) const {
    return heads_of(part.heads, layout_->tp_size, layout_->tp_rank).count;
  }
  [[nodiscard]] Pieces::Field field(const KvPart& part, const KvBuffer& buffer) const {
    return {.region = buffer.region.id,
            .offset = buffer.offset,
            .length = part.head_size * size_of(part.dtype),
            .page_stride = part.page_stride,
            .outer_stride = part.token_stride,
            .inner_stride = part.head_stride,
            .outer_count = part.page_tokens,
            .inner_count = heads(part)};
  }

  std::string name_;
  std::optional<LayerRange> layers_;
  const KvLayout* layout_;
  std::vector<const KvPart*> parts_;
};

// A request's tokens, and the pages that hold any of them.
struct Held {
  Held(const Tier& tier, const KvRequest& request)
      : list(tier.replicated(request)), each(tier.page_tokens()) {
    const std::uint64_t room = start + list.pages.size() * each;
    end = list.end_token.value_or(std::min(room, request.tokens));
    if (end > room || end < list.first_token) {
      refuse("{} pages cannot hold the tokens {} to {}", list.pages.size(), list.first_token, end);
    }
    if (end > list.first_token) blocks = Blocks(list.pages).first((end - start + each - 1) / each);
  }

  [[nodiscard]] PageList share(std::uint32_t size, std::uint32_t rank) const {
    const Shard shard = shard_of(blocks.size(), size, rank);
    const auto token = [&](std::uint64_t page) {
      return std::clamp(start + page * each, list.first_token, end);
    };
    const Blocks own = blocks.subspan(shard.start, shard.count);
    return {{own.begin(), own.end()}, token(shard.start), token(shard.start + shard.count)};
  }

  const PageList& list;
  std::uint64_t each;
  std::uint64_t start = list.first_token / each * each;
  std::uint64_t end = 0;
  Blocks blocks{};
};

void check_distinct(std::vector<std::uint32_t> blocks) {
  std::ranges::sort(blocks);
  if (const auto twice = std::ranges::adjacent_find(blocks); twice != blocks.end())
    refuse("block {} is a destination twice", *twice);
}

void add_span(Pieces& side, LocalRegion region, std::uint64_t offset, std::uint64_t length) {
  side.groups.push_back({.fields = 1, .spans = 1});
  side.fields.push_back({.region = region.id});
  side.spans.push_back({offset, length});
}

// One of an item's two tensors.
struct Rows {
  const SlotPool& pool;
  LocalRegion whole;
  std::uint64_t offset = 0;
  std::uint64_t row_bytes = 0;
};

void add_rows(Plan& plan, Place place, const LandedItem& item, const Rows& rows) {
  if (rows.offset > rows.whole.size || item.rows > (rows.whole.size - rows.offset) / rows.row_bytes) {
    throw Error(Status::out_of_bounds,
                fmt::format("room {}: {} rows of {} bytes do not fit at offset {} of a region of {} bytes",
                            item.room, item.rows, rows.row_bytes, rows.offset, rows.whole.size));
  }
  for (Share& share : plan.shares) {
    const Shard shard = shard_of(item.rows, place.size, share.root);
    const std::uint64_t bytes = shard.count * rows.row_bytes;
    if (bytes == 0) continue;
    add_span(share.destination, rows.whole, rows.offset + shard.start * rows.row_bytes, bytes);
    if (share.root != place.rank) continue;
    if (!item.slot || shard.start < item.row_start ||
        shard.start + shard.count > item.row_start + item.row_count ||
        item.row_count > rows.pool.slot_bytes / rows.row_bytes) {
      refuse("room {}: the slot does not hold the shard of rank {} of {}", item.room, place.rank, place.size);
    }
    add_span(plan.source, rows.pool.region,
             *item.slot * rows.pool.slot_bytes + (shard.start - item.row_start) * rows.row_bytes, bytes);
  }
}

bool inner_is_contiguous(const Pieces::Field& field) {
  return field.inner_count == 1 || field.inner_stride == field.length;
}

// The outer repeat becomes the inner one.
void absorb_inner(Pieces::Field& field) {
  field.length *= field.inner_count;
  field.inner_count = std::exchange(field.outer_count, 1);
  field.inner_stride = std::exchange(field.outer_stride, 0);
}

void swap_repeats(Pieces::Field& field) {
  std::swap(field.inner_count, field.outer_count);
  std::swap(field.inner_stride, field.outer_stride);
}

}  // namespace

Plan plan_broadcast(Place place, const Caches& caches, const Broadcast& broadcast) {
  if (broadcast.root >= place.size) refuse("a group of {} has no rank {}", place.size, broadcast.root);
  const std::size_t count = broadcast.source_blocks.size();
  if (count != broadcast.destination_blocks.size()) {
    refuse("{} source blocks cannot pair with {} destination blocks", count,
           broadcast.destination_blocks.size());
  }
  const bool root = broadcast.root == place.rank;
  const Tier tier(caches, root ? broadcast.source : broadcast.destination, broadcast.layers);
  Plan plan{fmt::format("a broadcast with tag {} from rank {} of {} blocks of {}", broadcast.tag,
                        broadcast.root, count, tier.shape())};
  if (count == 0 || tier.empty()) return plan;
  if (!root) check_distinct(broadcast.destination_blocks);
  Share& share = plan.shares.emplace_back(Share{broadcast.root});
  (root ? plan.source : share.destination) =
      tier.pieces(root ? broadcast.source_blocks : broadcast.destination_blocks);
  return plan;
}

Plan plan_reassembly(Place place, const EmbeddingReceiverConfig& config, std::span<const WholeItem> items) {
  const std::uint64_t row_bytes = config.hidden * size_of(config.dtype);
  if (row_bytes == 0) refuse("the hidden size cannot be 0");
  Plan plan{fmt::format("the reassembly of rows of {} {}", config.hidden, to_string(config.dtype))};
  for (std::uint32_t root = 0; root < place.size; ++root) plan.shares.push_back({root});
  for (const WholeItem& whole : items) {
    const LandedItem& item = whole.item;
    plan.subject +=
        fmt::format(", room {} of {} rows and {} levels", item.room, item.rows, item.deepstack_levels);
    add_rows(plan, place, item, {config.pool, whole.matrix, whole.offset, row_bytes});
    if (item.deepstack_levels == 0) continue;
    if (!config.deepstack_pool) refuse("room {} has deepstack rows, but there is no pool of them", item.room);
    add_rows(
        plan, place, item,
        {*config.deepstack_pool, whole.deepstack, whole.deepstack_offset, row_bytes * item.deepstack_levels});
  }
  std::erase_if(plan.shares, [](const Share& share) { return share.destination.groups.empty(); });
  return plan;
}

Plan plan_replication(Place place, const Caches& caches, const std::string& cache, const KvRequest& request,
                      std::optional<LayerRange> layers) {
  const Tier tier(caches, cache, layers);
  const Held held(tier, request);
  Plan plan{fmt::format("the replication of room {}, tokens {} to {}, of {}", request.room,
                        held.list.first_token, held.end, tier.shape())};
  for (std::uint32_t root = 0; root < place.size; ++root) {
    Pieces pieces = tier.pieces(held.share(place.size, root).pages);
    if (pieces.groups.empty()) continue;
    Share& share = plan.shares.emplace_back(Share{root});
    (root == place.rank ? plan.source : share.destination) = std::move(pieces);
  }
  return plan;
}

KvRequest share_of(Place place, const Caches& caches, const std::string& cache, KvRequest request) {
  PageList own = Held(Tier(caches, cache, std::nullopt), request).share(place.size, place.rank);
  request.pages->cache = std::move(own);
  return request;
}

void merge_repeats(Pieces& side) {
  for (Pieces::Field& field : side.fields) {
    for (int level = 0; level < 2 && inner_is_contiguous(field); ++level) absorb_inner(field);
  }
}

void merge_repeats(Pieces& one, Pieces& other) {
  if (one.fields.size() != other.fields.size())
    throw Error(Status::mismatch, "the root's blocks have another shape than ours");
  for (std::size_t i = 0; i < one.fields.size(); ++i) {
    Pieces::Field& a = one.fields[i];
    Pieces::Field& b = other.fields[i];
    if (a.outer_stride == a.length && b.outer_stride == b.length) {
      swap_repeats(a);
      swap_repeats(b);
    }
    for (int level = 0; level < 2 && inner_is_contiguous(a) && inner_is_contiguous(b); ++level) {
      absorb_inner(a);
      absorb_inner(b);
    }
  }
}

}  // namespace kvferry::fanout
