#include "control/kv_layout.hpp"

#include <fmt/core.h>

#include <set>

#include "control/kv_overlap.hpp"
#include "control/messages.hpp"
#include "control/require.hpp"

namespace kvferry {
namespace {

using control::head_bytes;
using control::product;
using control::require;

constexpr std::uint32_t max_layers = 4096;
constexpr std::size_t max_extras = 256;

void check_part(const KvLayout& layout, const KvPart& part) {
  require(part.head_size > 0 && part.page_tokens > 0 && part.pages > 0,
          "part '{}' needs a positive head_size, page_tokens and pages", part.name);
  require(!part.follows_cache ||
              (part.page_tokens == layout.cache.page_tokens && part.pages == layout.cache.pages),
          "part '{}' follows the cache, so it needs the cache's page_tokens and pages", part.name);
  for (std::size_t i = 0; i < part.layers.size(); ++i) {
    const std::uint32_t layer = part.layers[i].layer;
    require(layer == KvLayer::none || (layer >= layout.first_layer && layer < layout.end_layer),
            "part '{}' has layer {}, but this rank's are {} to {}", part.name, layer, layout.first_layer,
            layout.end_layer - 1);
    require(layer != KvLayer::none || !part.follows_cache,
            "part '{}' has the cache's pages, so each of its buffers needs a layer", part.name);
    require(i == 0 || layer > part.layers[i - 1].layer, "part '{}' must list its layers once each, ascending",
            part.name);
    require(part.layers[i].v.has_value() == part.layers[0].v.has_value(),
            "part '{}' has a V in only some layers", part.name);
  }
}

control::TokenPages resolve(const PageList& list, const KvPart& part, std::uint64_t most) {
  require(list.first_token <= most && list.end_token.value_or(list.first_token) >= list.first_token &&
              list.end_token <= most,
          "part '{}' lists tokens {} to {}, of at most {}", part.name, list.first_token,
          list.end_token.value_or(most), most);
  const std::uint64_t page_end = (list.first_token / part.page_tokens + list.pages.size()) * part.page_tokens;
  control::TokenPages resolved{
      {list.first_token, list.end_token.value_or(std::clamp(page_end, list.first_token, most))}, list.pages};
  check_holds(resolved, part.page_tokens, part.name);
  if (const auto highest = std::ranges::max_element(list.pages);
      highest != list.pages.end() && *highest >= part.pages) {
    throw Error(Status::out_of_bounds,
                fmt::format("part '{}' has {} pages, and so no page {}", part.name, part.pages, *highest));
  }
  return resolved;
}

}  // namespace

HeadRange heads_of(std::uint32_t heads, std::uint32_t tp_size, std::uint32_t tp_rank) {
  require(tp_rank < tp_size, "tp_rank {} is not below tp_size {}", tp_rank, tp_size);
  require(heads > 0 && (heads % tp_size == 0 || tp_size % heads == 0),
          "{} heads cannot be spread evenly over tp_size {}", heads, tp_size);
  const control::Interval held = control::overlapping(tp_rank, tp_size, heads);
  return {static_cast<std::uint32_t>(held.first), static_cast<std::uint32_t>(held.size())};
}

std::uint64_t layer_bytes(const KvPart& part, std::uint32_t tp_size, KvPacking packing) {
  return product({packing == KvPacking::single ? 1U : 2U, part.pages, part.page_tokens,
                  heads_of(part.heads, tp_size, 0).count, head_bytes(part)});
}

KvPart arranged(KvPart part, const KvLayout& layout, KvOrder order, KvPacking packing,
                std::span<const LocalRegion> regions) {
  require(layout.first_layer < layout.end_layer && layout.end_layer <= max_layers,
          "a rank has 1 to {} layers", max_layers);
  const std::size_t layers = layout.end_layer - layout.first_layer;
  const bool own_v = packing == KvPacking::apart && regions.size() == 2 * layers;
  require(regions.size() == 1 || regions.size() == layers || own_v, "{} regions cannot hold {} layers",
          regions.size(), layers);
  const std::uint64_t each_layer = layer_bytes(part, layout.tp_size, packing);
  const std::uint64_t heads = heads_of(part.heads, layout.tp_size, layout.tp_rank).count;
  const std::uint64_t cell = head_bytes(part) * (packing == KvPacking::by_head ? 2 : 1);
  const std::uint64_t page = cell * heads * part.page_tokens;
  part.head_stride = order == KvOrder::token_major ? cell : cell * part.page_tokens;
  part.token_stride = order == KvOrder::token_major ? cell * heads : cell;
  part.page_stride = packing == KvPacking::by_page ? 2 * page : page;
  std::uint64_t to_v = each_layer / 2;
  if (packing == KvPacking::by_page) to_v = page;
  if (packing == KvPacking::by_head) to_v = head_bytes(part);

  part.layers.clear();
  for (std::uint32_t i = 0; i < layers; ++i) {
    const KvBuffer k =
        regions.size() == 1 ? KvBuffer{regions[0], product({i, each_layer})} : KvBuffer{regions[i]};
    KvLayer& layer = part.layers.emplace_back(KvLayer{layout.first_layer + i, k});
    if (packing != KvPacking::single)
      layer.v = own_v ? KvBuffer{regions[layers + i]} : KvBuffer{k.region, k.offset + to_v};
  }
  return part;
}

namespace control {

KvLayout checked(KvLayout layout) {
  require(layout.first_layer < layout.end_layer && layout.end_layer <= layout.total_layers &&
              layout.total_layers <= max_layers,
          "first_layer {}, end_layer {} and total_layers {} must ascend, to at most {}", layout.first_layer,
          layout.end_layer, layout.total_layers, max_layers);
  require(
      layout.pp_rank < layout.pp_size && std::uint64_t{layout.pp_size} * layout.tp_size <= Fanout::max_size,
      "pp_rank {} must be below pp_size {}, in a group of at most {} ranks", layout.pp_rank, layout.pp_size,
      Fanout::max_size);
  require((layout.pp_rank == 0) == (layout.first_layer == 0) &&
              (layout.pp_rank + 1 == layout.pp_size) == (layout.end_layer == layout.total_layers),
          "stage {} of {} cannot have layers {} to {} of {}", layout.pp_rank, layout.pp_size,
          layout.first_layer, layout.end_layer - 1, layout.total_layers);
  require(layout.extras.size() <= max_extras, "a layout has at most {} extra parts", max_extras);
  layout.cache.follows_cache = true;
  std::ranges::sort(layout.extras, {}, &KvPart::name);
  std::set<std::string> names;
  bool has_buffers = false;
  for (std::size_t index = 0; index < part_count(layout); ++index) {
    const KvPart& part = part_at(layout, index);
    require(names.insert(part.name).second, "two parts are named '{}'", part.name);
    check_part(layout, part);
    has_buffers = has_buffers || !part.layers.empty();
  }
  require(has_buffers, "the layout has no buffers");
  check_buffers(layout);
  return layout;
}

void check_holds(const TokenPages& list, std::uint32_t page_tokens, const std::string& part) {
  if (list.tokens.empty()) return;
  const std::uint64_t needed = (list.tokens.end - 1) / page_tokens - list.tokens.first / page_tokens + 1;
  if (list.pages.size() >= needed) return;
  throw Error(Status::too_large,
              fmt::format("in part '{}', tokens {} to {} need {} pages, but {} are listed", part,
                          list.tokens.first, list.tokens.end - 1, needed, list.pages.size()));
}

std::vector<TokenPages> lists_by_part(const KvLayout& layout, const KvPages& pages, std::uint64_t tokens) {
  std::vector<TokenPages> lists(part_count(layout));
  lists[0] = resolve(pages.cache, layout.cache, tokens);
  for (std::size_t index = 1; index < lists.size(); ++index) {
    if (part_at(layout, index).follows_cache) lists[index] = lists[0];
  }
  for (const ExtraPages& extra : pages.extras) {
    const auto part = std::ranges::find(layout.extras, extra.part, &KvPart::name);
    require(part != layout.extras.end() && !part->follows_cache,
            "the layout has no extra part '{}' with pages of its own", extra.part);
    require(std::ranges::count(pages.extras, extra.part, &ExtraPages::part) == 1, "part '{}' is listed twice",
            extra.part);
    lists[1 + (part - layout.extras.begin())] = resolve(extra.list, *part, max_tokens);
  }
  return lists;
}

}  // namespace control
}  // namespace kvferry
