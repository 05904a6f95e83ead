#include "kit/item.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace kvferry::tools {
namespace {

// A model's output has a batch dimension in front, which is dropped if it is 1.
TensorInfo matrix(const SafetensorsReader& file, const std::string& name) {
  TensorInfo info = file.tensor(name);
  const std::string shape = fmt::to_string(fmt::join(info.shape, ", "));
  if (info.shape.size() == 3 && info.shape.front() == 1) info.shape.erase(info.shape.begin());
  if (info.shape.size() != 2 || info.bytes == 0) {
    throw file.refusal(fmt::format(
        "tensor '{}' has shape [{:.200}]; it must be [rows, width] or [1, rows, width], and not empty", name,
        shape));
  }
  return info;
}

}  // namespace

EmbeddingChunk ItemLayout::chunk(RoomId room, LocalRegion source, std::uint64_t offset) const {
  EmbeddingChunk result{room, source, offset, shape.rows, shape.hidden, shape.dtype};
  if (levels > 0) result.deepstack = DeepstackRows{source, offset + shape.bytes(), levels};
  return result;
}

ItemFile::ItemFile(const std::string& path) : file_(path) {
  const TensorInfo embeddings = matrix(file_, embeddings_tensor);
  const std::uint64_t rows = embeddings.shape[0];
  const std::uint64_t hidden = embeddings.shape[1];
  if (rows > max_rows || hidden > max_hidden) {
    throw file_.refusal(
        fmt::format("'embeddings' is {} x {}, and the limit is {} x {}", rows, hidden, max_rows, max_hidden));
  }
  layout_.shape = {rows, static_cast<std::uint32_t>(hidden), embeddings.dtype};
  embeddings_start_ = embeddings.start;
  if (!file_.has(deepstack_tensor)) return;

  const TensorInfo deepstack = matrix(file_, deepstack_tensor);
  const std::uint64_t width = deepstack.shape[1];
  if (deepstack.shape[0] != rows) {
    throw file_.refusal(
        fmt::format("'deepstack' has {} rows, but 'embeddings' has {}", deepstack.shape[0], rows));
  }
  if (deepstack.dtype != embeddings.dtype) {
    throw file_.refusal(fmt::format("'deepstack' has dtype {}, but 'embeddings' has {}",
                                    to_string(deepstack.dtype), to_string(embeddings.dtype)));
  }
  if (width % hidden != 0 || width / hidden > max_deepstack_levels) {
    throw file_.refusal(fmt::format("'deepstack' has width {}, which is not 1 to {} levels of hidden size {}",
                                    width, max_deepstack_levels, hidden));
  }
  layout_.levels = static_cast<std::uint32_t>(width / hidden);
  deepstack_start_ = deepstack.start;
}

void ItemFile::read(std::uint64_t offset, std::span<std::byte> bytes) const {
  const std::uint64_t boundary = layout_.shape.bytes();
  const std::size_t before = std::min(bytes.size(), boundary - std::min(offset, boundary));
  file_.read(embeddings_start_ + offset, bytes.first(before));
  file_.read(deepstack_start_ + offset + before - boundary, bytes.subspan(before));
}

}  // namespace kvferry::tools
