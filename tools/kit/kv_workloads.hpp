// The transfers that real models make between the first prefill rank and the first decode rank.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "kit/paged_cache.hpp"

namespace kvferry::tools {

struct KvWorkload {
  std::string name;
  std::string description;
  KvModel model;
  std::uint32_t prefill_tp = 1;
  std::uint32_t decode_tp = 1;  ///< At least prefill's, so the decode rank needs no other sender.

  [[nodiscard]] KvShare share(KvRole role, std::uint64_t tokens) const {
    return {model, tokens, {role, role == KvRole::prefill ? prefill_tp : decode_tp}};
  }

  /// A rank's layout, with its real strides, as if the model had only the pair's heads and no other ranks.
  [[nodiscard]] KvLayout pair_layout(const PagedCache& cache) const;
  /// The longest span that is contiguous on both sides, in a full page.
  [[nodiscard]] std::uint64_t piece_size() const;
  [[nodiscard]] std::uint64_t pieces(std::uint64_t tokens) const;
};

std::span<const KvWorkload> kv_workloads();
/// Throws Error, listing the names, for an unknown one.
const KvWorkload& kv_workload(std::string_view name);

}  // namespace kvferry::tools
