// A rank's KV cache in any arrangement, with indexing of its own: it shares no code with the plan.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <numeric>
#include <random>

#include "common/bytes.hpp"
#include "kvferry/kv.hpp"

namespace kvferry::test {

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  std::uint32_t from(std::uint32_t low, std::uint32_t high) { return low + random_() % (high - low + 1); }
  std::uint32_t of(std::initializer_list<std::uint32_t> values) {
    return values.begin()[from(0, values.size() - 1)];
  }
  bool coin() { return from(0, 1) == 0; }
  void shuffle(auto& list) { std::shuffle(list.begin(), list.end(), random_); }

 private:
  std::mt19937 random_;
};

/// What both sides agree on for one part. Elements are two bytes.
struct PartModel {
  std::string name;
  std::uint32_t heads = 1;
  std::uint32_t head_size = 1;
  bool has_v = false;
  bool follows_cache = false;
  std::vector<std::uint32_t> layers{};
  std::uint64_t first_token = 0;  ///< What the receiver wants.
  std::uint64_t end_token = 0;
};

struct KvModel {
  std::uint32_t layers = 1;
  std::vector<PartModel> parts{};  ///< The cache first.

  [[nodiscard]] std::uint64_t tokens() const { return parts[0].end_token; }
};

/// One side's parallel sizes and page size.
struct KvNode {
  std::uint32_t tp_size = 1;
  std::vector<std::uint32_t> stage_starts = {0};
  std::uint32_t page_tokens = 4;

  [[nodiscard]] std::uint32_t ranks() const { return tp_size * stage_starts.size(); }
};

class KvCache {
 public:
  using Register = std::function<LocalRegion(std::span<std::byte>)>;

  /// The order of the axes, the padding, the regions and the pages in use are all drawn from `dice`.
  KvCache(const KvModel& model, const KvNode& node, std::uint32_t rank, Dice& dice, const Register& enroll)
      : model_(model) {
    const std::uint32_t stage = rank / node.tp_size;
    const auto stages = static_cast<std::uint32_t>(node.stage_starts.size());
    layout = {"model",
              model.layers,
              node.stage_starts[stage],
              stage + 1 < stages ? node.stage_starts[stage + 1] : model.layers,
              node.tp_size,
              rank % node.tp_size,
              stages,
              stage};
    for (const PartModel& part : model.parts) {
      const bool follows = part.follows_cache && !stores_.empty();
      Store& store = stores_.emplace_back();
      store.page_tokens = part.end_token == 1 && !part.follows_cache ? 1 : node.page_tokens;
      store.pages.resize(part.end_token / store.page_tokens + 3);
      std::iota(store.pages.begin(), store.pages.end(), 0);
      if (dice.from(0, 3) > 0) dice.shuffle(store.pages);
      if (follows) store.pages = stores_[0].pages;
      (stores_.size() == 1 ? layout.cache : layout.extras.emplace_back()) =
          lay_out(part, store, dice, enroll);
    }
  }

  /// The pages that hold these tokens of a part.
  [[nodiscard]] PageList list(std::size_t part, std::uint64_t first, std::uint64_t end) const {
    const Store& store = stores_[part];
    const std::uint32_t* pages = store.pages.data();
    return {{pages + first / store.page_tokens, pages + (end + store.page_tokens - 1) / store.page_tokens},
            first,
            end};
  }

  /// Everything that a receiver wants or, for a sender, everything from token 0.
  [[nodiscard]] KvPages all_pages(bool wanted) const {
    KvPages pages;
    for (std::size_t i = 0; i < stores_.size(); ++i) {
      const PartModel& part = model_.parts[i];
      const PageList pages_of_part = list(i, wanted ? part.first_token : 0, part.end_token);
      if (i == 0) pages.cache = pages_of_part;
      if (!part.follows_cache) pages.extras.push_back({part.name, pages_of_part});
    }
    return pages;
  }

  void fill() {
    for (std::size_t i = 0; i < stores_.size(); ++i) write(i, 0, stores_[i].memories);
  }

  /// Whether every wanted element is right, and no other byte has changed.
  [[nodiscard]] bool holds_what_it_wanted() const {
    for (std::size_t i = 0; i < stores_.size(); ++i) {
      std::deque<Bytes> expected = stores_[i].memories;
      for (Bytes& memory : expected) wipe(memory);
      write(i, model_.parts[i].first_token, expected);
      if (!std::ranges::equal(expected, stores_[i].memories, same)) return false;
    }
    return true;
  }

  [[nodiscard]] bool is_untouched() const {
    return std::ranges::all_of(
        stores_, [](const Store& store) { return std::ranges::all_of(store.memories, untouched); });
  }

  [[nodiscard]] std::uint64_t wanted_bytes() const {
    std::uint64_t bytes = 0;
    for (std::size_t i = 0; i < stores_.size(); ++i) {
      const PartModel& part = model_.parts[i];
      bytes += stores_[i].layers.size() * (part.has_v ? 2 : 1) * (part.end_token - part.first_token) *
               heads_here(part) * part.head_size * 2;
    }
    return bytes;
  }

  KvLayout layout;

 private:
  enum Axis : std::uint8_t { layer_axis, half_axis, page_axis, token_axis, head_axis };

  struct Store {
    std::uint32_t page_tokens = 1;
    std::vector<std::uint32_t> pages;
    std::vector<std::uint32_t> layers;
    std::array<std::uint64_t, 5> strides{};
    std::array<std::size_t, 2> memory_strides{};  // For the layer and the half.
    std::deque<Bytes> memories;
  };

  [[nodiscard]] std::uint32_t heads_here(const PartModel& part) const {
    return std::max(1U, part.heads / layout.tp_size);
  }

  KvPart lay_out(const PartModel& part, Store& store, Dice& dice, const Register& enroll) const {
    std::ranges::copy_if(part.layers, std::back_inserter(store.layers), [&](std::uint32_t layer) {
      return layer == KvLayer::none || (layer >= layout.first_layer && layer < layout.end_layer);
    });
    std::array<std::uint64_t, 5> counts = {std::max<std::size_t>(store.layers.size(), 1),
                                           part.has_v ? 2U : 1U, store.pages.size(), store.page_tokens,
                                           heads_here(part)};
    std::size_t memories = 1;
    for (const Axis axis : {half_axis, layer_axis}) {
      if (dice.from(0, 2) == 0)
        store.memory_strides.at(axis) = std::exchange(memories, memories * std::exchange(counts.at(axis), 1));
    }
    std::array<Axis, 5> innermost_first = {head_axis, token_axis, page_axis, half_axis, layer_axis};
    if (dice.coin()) dice.shuffle(innermost_first);
    std::uint64_t bytes = part.head_size * 2;
    for (const Axis axis : innermost_first) {
      if (dice.from(0, 5) == 0) bytes += 2 * dice.from(1, 4);
      store.strides.at(axis) = counts.at(axis) == 1 ? 0 : bytes;
      bytes *= counts.at(axis);
    }
    std::vector<LocalRegion> regions;
    while (regions.size() < memories) regions.push_back(enroll(store.memories.emplace_back(bytes, guard)));

    KvPart described{part.name,
                     DType::bfloat16,
                     part.heads,
                     part.head_size,
                     store.page_tokens,
                     static_cast<std::uint32_t>(store.pages.size()),
                     store.strides[page_axis],
                     store.strides[token_axis],
                     store.strides[head_axis],
                     {},
                     part.follows_cache};
    for (std::size_t i = 0; i < store.layers.size(); ++i) {
      const auto buffer = [&](std::size_t half) {
        return KvBuffer{regions[i * store.memory_strides[0] + half * store.memory_strides[1]],
                        i * store.strides[layer_axis] + half * store.strides[half_axis]};
      };
      described.layers.push_back(
          {store.layers[i], buffer(0), part.has_v ? std::optional(buffer(1)) : std::nullopt});
    }
    return described;
  }

  // Each head of each token is its own pattern, and so each element depends on all five of its indices.
  void write(std::size_t index, std::uint64_t first_token, std::deque<Bytes>& memories) const {
    const PartModel& part = model_.parts[index];
    const Store& store = stores_[index];
    const std::uint32_t first_head = layout.tp_rank * part.heads / layout.tp_size;
    for (std::size_t i = 0; i < store.layers.size() * (part.has_v ? 2 : 1); ++i) {
      const std::size_t layer = i % store.layers.size();
      const std::size_t half = i / store.layers.size();
      std::byte* const buffer =
          memories[layer * store.memory_strides[0] + half * store.memory_strides[1]].data() +
          layer * store.strides[layer_axis] + half * store.strides[half_axis];
      for (std::uint64_t token = first_token; token < part.end_token; ++token) {
        for (std::uint32_t head = 0; head < heads_here(part); ++head) {
          const std::uint64_t at = store.pages[token / store.page_tokens] * store.strides[page_axis] +
                                   token % store.page_tokens * store.strides[token_axis] +
                                   head * store.strides[head_axis];
          const std::uint64_t seed =
              (((index * 11 + store.layers[layer] % 11) * 2 + half) * 13 + first_head + head) * 101 + token;
          test::fill({buffer + at, part.head_size * 2}, seed);
        }
      }
    }
  }

  KvModel model_;
  std::deque<Store> stores_;
};

/// A model, two nodes that can exchange it, and a way for each prefill rank to cut it into chunks.
struct KvScenario {
  KvScenario(unsigned seed, std::uint32_t most_tp) : dice(seed) {
    model.layers = dice.from(1, 7);
    std::vector<std::uint32_t> all(model.layers);
    std::iota(all.begin(), all.end(), 0);
    const bool mla = dice.from(0, 4) == 0;
    const std::uint32_t heads = mla ? 1 : dice.of({1, 2, 4, 6, 12});
    const std::uint32_t tokens = dice.from(1, 40);
    const std::uint32_t prefix = dice.coin() ? 0 : dice.from(0, tokens);
    const auto some_layers = [&] {
      std::vector<std::uint32_t> some;
      std::ranges::copy_if(all, std::back_inserter(some), [&](auto) { return dice.coin(); });
      return some;
    };
    model.parts.push_back({"kv", heads, dice.of({1, 4, 32, 700}), !mla, true, all, prefix, tokens});
    if (dice.coin()) model.parts.push_back({"scales", heads, 1, !mla, true, all, prefix, tokens});
    if (dice.coin()) model.parts.push_back({"aux", 1, 32, false, false, {KvLayer::none}, 0, 1});
    if (dice.coin())
      model.parts.push_back({"window", heads, 4, true, false, some_layers(), dice.from(0, tokens), tokens});
    if (dice.coin()) model.parts.push_back({"state", 24, 5, false, false, some_layers(), 0, 1});
    const std::uint32_t unit = dice.of({1, 2, 3, 4});
    const bool prefill_pages_are_larger = dice.coin();
    for (KvNode* node : {&prefill, &decode}) {
      do {
        node->tp_size = dice.of({1, 2, 3, 4, 6, 8});
      } while (node->tp_size > most_tp || (heads % node->tp_size != 0 && node->tp_size % heads != 0));
      node->page_tokens = unit * ((node == &prefill) == prefill_pages_are_larger ? dice.of({1, 2, 4}) : 1);
      while (node->ranks() <= most_tp && node->stage_starts.back() + 1 < model.layers && dice.coin()) {
        node->stage_starts.push_back(dice.from(node->stage_starts.back() + 1, model.layers - 1));
      }
    }
  }

  std::vector<KvChunk> chunks(const KvCache& cache, RoomId room) {
    std::vector<KvChunk> all;
    const bool by_layer = dice.coin();
    for (std::uint64_t token = dice.from(0, model.parts[0].first_token), end = 0; end < model.tokens();
         token = end) {
      end = dice.coin() ? model.tokens() : dice.from(token, model.tokens());
      for (std::uint32_t layer = cache.layout.first_layer; layer < cache.layout.end_layer;
           layer = all.back().layers->end) {
        const std::uint32_t end_layer =
            by_layer ? dice.from(layer + 1, cache.layout.end_layer) : cache.layout.end_layer;
        all.push_back({room, {cache.list(0, token, end)}, LayerRange{layer, end_layer}, false});
      }
    }
    all.push_back({room, {.extras = cache.all_pages(false).extras}});
    return all;
  }

  Dice dice;
  KvModel model;
  KvNode prefill;
  KvNode decode;
};

}  // namespace kvferry::test
