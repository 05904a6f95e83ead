// Where a rank keeps its KV cache. Threads: plain values.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "kvferry/dtype.hpp"
#include "kvferry/export.hpp"
#include "kvferry/region.hpp"

namespace kvferry {

/// Where page 0 starts.
struct KvBuffer {
  LocalRegion region{};
  std::uint64_t offset = 0;
};

struct KvLayer {
  /// For what belongs to no layer, such as the aux row. Every decode rank gets it from prefill's last stage.
  static constexpr std::uint32_t none = ~std::uint32_t{0};

  std::uint32_t layer = none;  ///< In the whole model.
  KvBuffer k{};
  std::optional<KvBuffer> v{};  ///< Unset where there is one tensor: MLA's latents, a state, the aux row.
};

/// Paged tensors of one shape. One head of one token is `head_size` contiguous elements, at
/// buffer + page x page_stride + token x token_stride + head x head_stride bytes, where the token counts from
/// its page's first and the head from this rank's first.
struct KvPart {
  std::string name = "kv";
  DType dtype = DType::bfloat16;
  /// Of the whole model. TP ranks split them evenly or, if there are more ranks, neighbours hold the same
  /// one. So 1, as for MLA, means that every rank holds everything.
  std::uint32_t heads = 1;
  std::uint32_t head_size = 0;
  std::uint32_t page_tokens = 1;
  std::uint32_t pages = 0;  ///< In the pool.
  std::uint64_t page_stride = 0;
  std::uint64_t token_stride = 0;
  std::uint64_t head_stride = 0;
  std::vector<KvLayer> layers{};  ///< Ascending. A hybrid model's part has only some of the rank's layers.
  bool follows_cache = false;     ///< An extra part that uses the cache's page lists, as fp8 scales do.
};

struct KvLayout {
  std::string model{};  ///< Must be the same on both sides.
  std::uint32_t total_layers = 0;
  std::uint32_t first_layer = 0;  ///< This PP stage's layers are from here
  std::uint32_t end_layer = 0;    ///< to just before here.
  std::uint32_t tp_size = 1;
  std::uint32_t tp_rank = 0;
  std::uint32_t pp_size = 1;
  std::uint32_t pp_rank = 0;
  KvPart cache{};
  std::vector<KvPart> extras{};  ///< Matched by name.
};

struct HeadRange {
  std::uint32_t first = 0;
  std::uint32_t count = 0;
};

/// The heads that a rank holds. Throws Error unless one of `heads` and `tp_size` divides the other.
KVFERRY_API HeadRange heads_of(std::uint32_t heads, std::uint32_t tp_size, std::uint32_t tp_rank);

enum class KvOrder : std::uint8_t {
  token_major,  ///< NHD.
  head_major,   ///< HND.
};

enum class KvPacking : std::uint8_t {
  single,   ///< One tensor and no V, as for MLA.
  apart,    ///< All of a layer's K pages, and then all its V pages.
  by_page,  ///< A page holds its K and then its V.
  by_head,  ///< Each head's V follows its K.
};

/// The bytes that one layer of `part` takes on a rank, without padding. Throws Error.
KVFERRY_API std::uint64_t layer_bytes(const KvPart& part, std::uint32_t tp_size, KvPacking packing);

/// Gives `part`, whose shape is set, the strides and buffers of an unpadded cache for all of the layout's
/// layers. `regions` is one for all, one for each layer or, if K and V are apart, every layer's K and then
/// every layer's V. Throws Error.
KVFERRY_API KvPart arranged(KvPart part, const KvLayout& layout, KvOrder order, KvPacking packing,
                            std::span<const LocalRegion> regions);

}  // namespace kvferry
