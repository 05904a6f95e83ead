// What a decode rank tells a prefill rank, and what it hears back with each chunk.
#pragma once

#include "control/kv_layout.hpp"
#include "control/messages.hpp"

namespace kvferry::control {

/// A buffer of the receiver's.
struct Place {
  RegionId region = 0;
  std::uint64_t offset = 0;
};

struct LayerTerms {
  std::uint64_t layer = 0;
  Place k{};
  Place v{};
};

struct PartTerms {
  std::string name{};
  DType dtype = DType::bfloat16;
  std::uint32_t heads = 0;
  std::uint32_t head_size = 0;
  std::uint32_t page_tokens = 0;
  std::uint64_t page_stride = 0;
  std::uint64_t token_stride = 0;
  std::uint64_t head_stride = 0;
  bool has_v = false;
  bool follows_cache = false;
  std::vector<LayerTerms> layers{};
  TokenPages list{};

  static auto members(auto& self) {
    return std::tie(self.name, self.dtype, self.heads, self.head_size, self.page_tokens, self.page_stride,
                    self.token_stride, self.head_stride, self.has_v, self.follows_cache, self.layers,
                    self.list);
  }
};

struct KvTerms {
  static constexpr Cargo cargo = Cargo::kv;

  std::string model{};
  std::uint32_t total_layers = 0;
  Interval layers{};
  std::uint64_t tokens = 0;
  std::vector<PartTerms> parts{};

  static auto members(auto& self) {
    return std::tie(self.model, self.total_layers, self.layers, self.tokens, self.parts);
  }
};

/// With this chunk and those before it, the sender has sent all that this receiver gets from it of its
/// layers below `done`.
struct StageNote {
  std::uint32_t first_layer = 0;
  std::uint32_t done = 0;
  std::uint32_t end_layer = 0;
};

}  // namespace kvferry::control
