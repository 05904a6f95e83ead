// Which rows go where: a pure function of the chunk and the receivers' terms.
#pragma once

#include <string>

#include "control/sending_rooms.hpp"
#include "kvferry/embedding.hpp"

namespace kvferry::control {

/// What a receiver expects, and its slot.
struct EmbeddingTerms {
  static constexpr Cargo cargo = Cargo::embeddings;

  std::string model{};
  std::uint64_t rows = 0;
  std::uint32_t hidden = 0;
  DType dtype = DType::bfloat16;
  std::uint32_t levels = 0;
  bool any_levels = false;
  bool shard = true;
  Extent slot{};
  Extent deepstack_slot{};

  static auto members(auto& self) {
    return std::tie(self.model, self.rows, self.hidden, self.dtype, self.levels, self.any_levels, self.shard,
                    self.slot, self.deepstack_slot);
  }
};

/// Saturates instead of wrapping.
std::uint64_t tensor_bytes(std::uint64_t rows, std::uint32_t hidden, DType dtype, std::uint32_t levels = 1);

/// Throws Error if the chunk is malformed or lies outside its regions. Each delivery's note gives the levels.
Chunk plan_embedding(const EmbeddingChunk& chunk, const std::string& model);

}  // namespace kvferry::control
