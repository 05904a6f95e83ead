#include "control/kv_plan.hpp"

#include <fmt/format.h>

#include "control/kv_reslice.hpp"
#include "control/terms.hpp"

namespace kvferry::control {
namespace {

/// What one receiver gets of one part.
struct Route {
  Interval heads;  // In the whole model.
  std::uint64_t source_head = 0;
  std::uint64_t destination_head = 0;
  /// For each of the part's layers here. Null where the receiver lacks it, or a replica sends it.
  std::vector<const LayerTerms*> layers{};
};

struct Destination {
  KvTerms terms;
  std::vector<Route> routes{};
};

bool ends_the_model(const KvLayout& layout) { return layout.end_layer == layout.total_layers; }

void check_part(const KvPart& ours, const PartTerms& theirs, bool is_cache) {
  const auto check = [&](std::string_view field, const auto& sender, const auto& receiver) {
    if (sender != receiver)
      check_same(is_cache ? std::string(field) : fmt::format("{} of part '{}'", field, ours.name), sender,
                 receiver);
  };
  check("dtype", to_string(ours.dtype), to_string(theirs.dtype));
  check("heads", ours.heads, theirs.heads);
  check("head_size", ours.head_size, theirs.head_size);
  check("follows_cache", ours.follows_cache, theirs.follows_cache);
  if (theirs.page_tokens == 0 ||
      (ours.page_tokens % theirs.page_tokens != 0 && theirs.page_tokens % ours.page_tokens != 0)) {
    check("page_tokens, of which neither divides the other,", ours.page_tokens, theirs.page_tokens);
  }
  if (!ours.layers.empty() && !theirs.layers.empty()) {
    const auto halves = [](bool has_v) -> std::string_view { return has_v ? "K and V" : "one tensor"; };
    check("the kind of cache", halves(ours.layers[0].v.has_value()), halves(theirs.has_v));
  }
  check_holds(theirs.list, theirs.page_tokens, theirs.name);
}

void check_terms(const KvLayout& ours, const KvTerms& theirs) {
  check_same_model(ours.model, theirs.model);
  check_same("total_layers", ours.total_layers, theirs.total_layers);
  if (theirs.parts.empty()) throw Error(Status::mismatch, "the receiver has no cache");
  const auto their_extras = std::span(theirs.parts).subspan(1);
  if (!std::ranges::equal(ours.extras, their_extras, {}, &KvPart::name, &PartTerms::name)) {
    const auto names = [](const auto& parts) {
      std::string text;
      for (const auto& part : parts) text += fmt::format("{}'{}'", text.empty() ? "" : ", ", part.name);
      return "[" + text + "]";
    };
    throw Error(Status::mismatch, fmt::format("extras differs: the sender has {} and the receiver {}",
                                              names(ours.extras), names(their_extras)));
  }
  for (std::size_t index = 0; index < theirs.parts.size(); ++index)
    check_part(part_at(ours, index), theirs.parts[index], index == 0);
}

// The layers that both ranks answer for must be the same ones in each part.
std::vector<const LayerTerms*> pair_layers(const KvLayout& layout, const KvPart& ours, const KvTerms& terms,
                                           const PartTerms& theirs) {
  const Interval shared = Interval{layout.first_layer, layout.end_layer} & terms.layers;
  const auto is_shared = [&](std::uint64_t layer) {
    return layer == KvLayer::none ? ends_the_model(layout) : shared.covers({layer, layer + 1});
  };
  const auto refuse = [&](std::uint64_t layer, bool sender_has_it) {
    const std::string name =
        layer == KvLayer::none ? "the buffer of no layer" : fmt::format("layer {}", layer);
    check_same(fmt::format("part '{}'", ours.name), sender_has_it ? name : "none",
               sender_has_it ? "none" : name);
  };
  std::vector<const LayerTerms*> paired(ours.layers.size());
  for (const LayerTerms& layer : theirs.layers) {
    if (!is_shared(layer.layer)) continue;
    const auto found = std::ranges::lower_bound(ours.layers, layer.layer, {}, &KvLayer::layer);
    if (found == ours.layers.end() || found->layer != layer.layer) refuse(layer.layer, false);
    paired[found - ours.layers.begin()] = &layer;
  }
  for (std::size_t i = 0; i < paired.size(); ++i) {
    if (paired[i] == nullptr && is_shared(ours.layers[i].layer)) refuse(ours.layers[i].layer, true);
  }
  return paired;
}

Route route_of(const KvLayout& layout, const KvPart& ours, const KvTerms& terms, const PartTerms& theirs,
               const Ask& ask) {
  const std::uint32_t their_rank = ask.rank % ask.fanout.tp_size;
  const Interval our_heads = overlapping(layout.tp_rank, layout.tp_size, ours.heads);
  const Interval their_heads = overlapping(their_rank, ask.fanout.tp_size, ours.heads);
  const Interval heads = our_heads & their_heads;
  Route route{heads, heads.first - our_heads.first, heads.first - their_heads.first,
              pair_layers(layout, ours, terms, theirs)};

  // The receiver's senders that hold these heads too take turns, layer by layer.
  const Interval replicas = overlapping(heads.first, ours.heads, layout.tp_size) &
                            overlapping(their_rank, ask.fanout.tp_size, layout.tp_size);
  const bool serves = !heads.empty() && replicas.covers({layout.tp_rank, layout.tp_rank + 1});
  for (std::size_t i = 0; i < route.layers.size(); ++i) {
    if (!serves || replicas.first + i % replicas.size() != layout.tp_rank) route.layers[i] = nullptr;
  }
  return route;
}

/// One room's receivers, and what has been sent to them so far.
class RoomPlan {
 public:
  RoomPlan(const KvLayout& layout, std::span<const Ask* const> asks) : layout_(layout) {
    destinations_.reserve(asks.size());
    for (const Ask* ask : asks) {
      Destination& destination = destinations_.emplace_back(Destination{decode_terms<KvTerms>(*ask)});
      const KvTerms& terms = destination.terms;
      check_terms(layout, terms);
      for (std::size_t index = 0; index < terms.parts.size(); ++index) {
        destination.routes.push_back(
            route_of(layout, part_at(layout, index), terms, terms.parts[index], *ask));
      }
    }
    for (std::size_t index = 0; index < part_count(layout); ++index)
      sent_.emplace_back(part_at(layout, index).layers.size());
  }

  std::vector<Delivery> plan(const std::vector<TokenPages>& lists, LayerRange layers, bool last) {
    for (std::size_t index = 0; index < lists.size(); ++index) note_sent(index, lists[index].tokens, layers);
    std::vector<Delivery> deliveries(destinations_.size());
    for (std::size_t i = 0; i < deliveries.size(); ++i) {
      for (std::size_t index = 0; index < lists.size(); ++index)
        add_part(deliveries[i].batch, destinations_[i], index, lists[index], layers);
      const wire::Bytes note = wire::encode(
          StageNote{layout_.first_layer, layers_done(destinations_[i], last), layout_.end_layer});
      deliveries[i].note.assign(reinterpret_cast<const char*>(note.data()), note.size());
    }
    return deliveries;
  }

 private:
  static bool in_chunk(std::uint32_t layer, LayerRange layers) {
    return layer == KvLayer::none || (layer >= layers.first && layer < layers.end);
  }

  void note_sent(std::size_t index, Interval tokens, LayerRange layers) {
    const KvPart& part = part_at(layout_, index);
    for (std::size_t i = 0; i < part.layers.size() && !tokens.empty(); ++i) {
      if (!in_chunk(part.layers[i].layer, layers)) continue;
      Interval& sent = sent_[index][i];
      if (!sent.empty() && tokens.first != sent.end) {
        throw Error(Status::mismatch,
                    fmt::format("{} has had tokens up to {}, so its next chunk cannot start at {}",
                                name_of(part, i), sent.end, tokens.first));
      }
      sent = {sent.empty() ? tokens.first : sent.first, tokens.end};
    }
  }

  void add_part(Batch& batch, const Destination& destination, std::size_t index, const TokenPages& list,
                LayerRange layers) const {
    const KvPart& ours = part_at(layout_, index);
    const PartTerms& theirs = destination.terms.parts[index];
    const Route& route = destination.routes[index];
    const Interval tokens = list.tokens & theirs.list.tokens;
    if (tokens.empty()) return;
    std::vector<LayerPair> pairs;
    for (std::size_t i = 0; i < ours.layers.size(); ++i) {
      if (route.layers[i] != nullptr && in_chunk(ours.layers[i].layer, layers))
        pairs.push_back({&ours.layers[i], route.layers[i]});
    }
    if (pairs.empty()) return;
    add_slice(batch,
              {ours, list, theirs, tokens, route.source_head, route.destination_head,
               static_cast<std::uint32_t>(route.heads.size())},
              pairs);
  }

  // Throws Error if more was sent than the receiver's prompt has or, at the last chunk, less than it granted.
  [[nodiscard]] std::uint32_t layers_done(const Destination& destination, bool last) const {
    std::uint32_t done = layout_.end_layer;
    for (std::size_t index = 0; index < sent_.size(); ++index) {
      const KvPart& part = part_at(layout_, index);
      const Interval wanted = destination.terms.parts[index].list.tokens;
      const std::uint64_t end = part.follows_cache ? destination.terms.tokens : wanted.end;
      for (std::size_t i = 0; i < part.layers.size(); ++i) {
        const Interval sent = sent_[index][i];
        if (destination.routes[index].layers[i] == nullptr || wanted.empty()) continue;
        if (sent.end == end && sent.covers(wanted)) continue;
        done = std::min(done, part.layers[i].layer);
        if (!last && sent.end <= end) continue;
        throw Error(
            Status::mismatch,
            fmt::format(
                "tokens differs in {}: the sender has those from {} to {} and the receiver from {} to {}",
                name_of(part, i), sent.first, sent.end, wanted.first, end));
      }
    }
    return done;
  }

  static std::string name_of(const KvPart& part, std::size_t i) {
    const std::uint32_t layer = part.layers[i].layer;
    return layer == KvLayer::none ? fmt::format("part '{}'", part.name)
                                  : fmt::format("layer {} of part '{}'", layer, part.name);
  }

  const KvLayout& layout_;
  std::vector<Destination> destinations_;
  std::vector<std::vector<Interval>> sent_;  // Tokens, by part and by its layer.
};

}  // namespace

Chunk plan_kv(std::shared_ptr<const KvLayout> layout, const KvChunk& chunk) {
  const LayerRange layers = chunk.layers.value_or(LayerRange{layout->first_layer, layout->end_layer});
  if (layers.first > layers.end || layers.first < layout->first_layer || layers.end > layout->end_layer) {
    throw Error(Status::invalid_argument,
                fmt::format("layers {} to {} are not within this rank's {} to {}", layers.first, layers.end,
                            layout->first_layer, layout->end_layer));
  }
  std::vector<TokenPages> lists = lists_by_part(*layout, chunk.pages, max_tokens);
  return {[layout = std::move(layout), lists = std::move(lists), layers, last = chunk.last](
              std::span<const Ask* const> asks, std::any& memo) {
            // The plan points into the layout, so it keeps that alive.
            using Memo = std::pair<std::shared_ptr<const KvLayout>, std::shared_ptr<RoomPlan>>;
            if (!memo.has_value()) memo = Memo(layout, std::make_shared<RoomPlan>(*layout, asks));
            return std::any_cast<Memo&>(memo).second->plan(lists, layers, last);
          },
          chunk.last};
}

}  // namespace kvferry::control
