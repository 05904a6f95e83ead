// One item's rows: the tensor `embeddings`, and perhaps `deepstack`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "kit/options.hpp"
#include "kit/safetensors.hpp"
#include "kvferry/embedding.hpp"

namespace kvferry::tools {

constexpr const char* embeddings_tensor = "embeddings";
constexpr const char* deepstack_tensor = "deepstack";
constexpr std::uint32_t max_deepstack_levels = 1024;

/// As one run of bytes, the embedding comes first and the deepstack rows follow.
struct ItemLayout {
  Shape shape{};
  std::uint32_t levels = 0;

  [[nodiscard]] std::uint64_t bytes() const { return shape.bytes() * (1 + levels); }
  /// For such a run at `offset` in `source`.
  [[nodiscard]] EmbeddingChunk chunk(RoomId room, LocalRegion source, std::uint64_t offset) const;
};

/// Its calls throw Error with `invalid_argument`, naming the file and what is wrong with it.
class ItemFile {
 public:
  explicit ItemFile(const std::string& path);

  [[nodiscard]] const ItemLayout& layout() const { return layout_; }
  /// Fills `bytes` from `offset` in the item's run of bytes.
  void read(std::uint64_t offset, std::span<std::byte> bytes) const;

 private:
  SafetensorsReader file_;
  ItemLayout layout_;
  std::uint64_t embeddings_start_ = 0;
  std::uint64_t deepstack_start_ = 0;
};

}  // namespace kvferry::tools
