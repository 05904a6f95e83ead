// One rank's KV cache for one prompt, with contents that every process can work out for itself.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kit/command.hpp"
#include "kit/memory.hpp"
#include "kvferry/kv.hpp"

namespace kvferry::tools {

struct KvModel {
  static constexpr DType dtype = DType::bfloat16;

  std::uint32_t layers = 0;
  std::uint32_t heads = 0;
  std::uint32_t head_size = 0;
  std::uint32_t page_tokens = 0;
  KvOrder order = KvOrder::token_major;
  KvPacking packing = KvPacking::apart;

  /// Heads as in Llama 3.
  static KvModel gqa(std::uint32_t layers, std::uint32_t heads, KvPacking packing = KvPacking::apart,
                     KvOrder order = KvOrder::token_major) {
    return {layers, heads, 128, 16, order, packing};
  }
  /// Latents as in DeepSeek-V3.
  static KvModel mla(std::uint32_t layers) {
    return {layers, 1, 512 + 64, 64, KvOrder::token_major, KvPacking::single};
  }

  [[nodiscard]] std::uint64_t head_bytes() const { return head_size * size_of(dtype); }
  [[nodiscard]] std::uint64_t tensors() const { return packing == KvPacking::single ? 1 : 2; }
  [[nodiscard]] std::uint64_t pages_for(std::uint64_t tokens) const {
    return (tokens + page_tokens - 1) / page_tokens;
  }
};

constexpr std::uint64_t max_prompt_tokens = std::uint64_t{1} << 24;

Flag tokens_flag(std::uint64_t& tokens, const std::string& preset);

enum class KvRole : std::uint8_t { prefill, decode };

/// Ranks count through a stage's TP group first.
struct KvNode {
  KvRole role = KvRole::prefill;
  std::uint32_t tp_size = 1;
  std::uint32_t pp_size = 1;

  [[nodiscard]] std::uint32_t ranks() const { return tp_size * pp_size; }
};

/// What a rank holds of a prompt.
struct KvShare {
  KvModel model{};
  std::uint64_t tokens = 0;
  KvNode node{};
  std::uint32_t rank = 0;

  /// Where they do not divide, the first stages have one more.
  [[nodiscard]] LayerRange layers() const;
  [[nodiscard]] HeadRange heads() const { return heads_of(model.heads, node.tp_size, rank % node.tp_size); }
  [[nodiscard]] std::uint64_t bytes() const;
  /// An eighth more than the prompt needs, so that a stray write has somewhere to show.
  [[nodiscard]] std::uint32_t pool_pages() const;
  [[nodiscard]] std::uint64_t pool_bytes() const;
};

/// The pages that a PagedCache of this share has the prompt in.
PageList draw_pages(const KvShare& share);

/// A pool with the prompt's pages in random order. No two follow each other on both prefill and decode.
class PagedCache {
 public:
  /// The pool's region is named "pages".
  PagedCache(Engine& engine, const Home& home, const KvShare& share);

  [[nodiscard]] const Pool& pool() const { return pool_; }
  [[nodiscard]] const KvLayout& layout() const { return layout_; }
  [[nodiscard]] const PageList& pages() const { return pages_; }

  /// Writes the prompt, and something else everywhere else.
  void fill() const;
  [[nodiscard]] bool holds_prompt() const;
  /// And every other byte is still zero.
  [[nodiscard]] bool holds_only_prompt() const;

 private:
  void for_each_head(const auto& visit) const;

  KvShare share_;
  Pool pool_;
  KvLayout layout_;
  PageList pages_;
};

}  // namespace kvferry::tools
