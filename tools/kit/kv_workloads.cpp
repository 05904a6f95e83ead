#include "kit/kv_workloads.hpp"

#include <vector>

namespace kvferry::tools {
namespace {

std::uint32_t heads_moved(const KvWorkload& workload) {
  return heads_of(workload.model.heads, workload.decode_tp, 0).count;
}

// Whether the heads that stay behind lie between one token and the next.
bool is_sliced(const KvWorkload& workload) {
  return workload.model.order == KvOrder::token_major &&
         heads_of(workload.model.heads, workload.prefill_tp, 0).count > heads_moved(workload);
}

std::uint64_t tensors_in_piece(const KvModel& model) {
  return model.packing == KvPacking::apart ? 1 : model.tensors();
}

}  // namespace

KvLayout KvWorkload::pair_layout(const PagedCache& cache) const {
  KvLayout layout = cache.layout();
  layout.tp_size = 1;
  layout.cache.heads = heads_moved(*this);
  return layout;
}

std::uint64_t KvWorkload::piece_size() const {
  return model.head_bytes() * heads_moved(*this) * tensors_in_piece(model) *
         (is_sliced(*this) ? 1 : model.page_tokens);
}

std::uint64_t KvWorkload::pieces(std::uint64_t tokens) const {
  return (is_sliced(*this) ? tokens : model.pages_for(tokens)) * model.layers * model.tensors() /
         tensors_in_piece(model);
}

std::span<const KvWorkload> kv_workloads() {
  constexpr KvPacking packed = KvPacking::by_head;
  static const std::vector<KvWorkload> workloads = {
      {"8b", "Llama-3-8B, TP 1, K and V apart", KvModel::gqa(32, 8)},
      {"8b-packed", "Llama-3-8B, TP 1, K and V packed", KvModel::gqa(32, 8, packed)},
      {"70b", "Llama-3-70B, TP 8, K and V apart", KvModel::gqa(80, 8), 8, 8},
      {"70b-packed", "Llama-3-70B, TP 8, K and V packed", KvModel::gqa(80, 8, packed), 8, 8},
      {"8b-tp1-tp8", "Llama-3-8B, TP 1 to 8, token-major", KvModel::gqa(32, 8), 1, 8},
      {"70b-tp4-tp8", "Llama-3-70B, TP 4 to 8, token-major", KvModel::gqa(80, 8), 4, 8},
      {"70b-tp4-tp8-hnd", "Llama-3-70B, TP 4 to 8, head-major, packed",
       KvModel::gqa(80, 8, packed, KvOrder::head_major), 4, 8},
      {"mla", "DeepSeek-V3, 64-token pages", KvModel::mla(61)},
  };
  return workloads;
}

const KvWorkload& kv_workload(std::string_view name) {
  std::string names;
  for (const KvWorkload& workload : kv_workloads()) {
    if (workload.name == fold(name)) return workload;
    names += (names.empty() ? "" : ", ") + workload.name;
  }
  throw bad_input("unknown workload '{}'; use one of {}", name, names);
}

}  // namespace kvferry::tools
