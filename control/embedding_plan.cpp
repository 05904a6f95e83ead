#include "control/embedding_plan.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "control/terms.hpp"

namespace kvferry {

Shard shard_of(std::uint64_t rows, std::uint32_t tp_size, std::uint32_t tp_rank) {
  if (tp_rank >= tp_size) {
    throw Error(Status::invalid_argument,
                fmt::format("tp_rank {} is not below tp_size {}", tp_rank, tp_size));
  }
  const std::uint64_t each = rows / tp_size;
  const std::uint64_t extra = rows % tp_size;
  return {tp_rank * each + std::min<std::uint64_t>(tp_rank, extra), each + (tp_rank < extra ? 1 : 0)};
}

namespace control {
namespace {

void check_source(std::string_view what, LocalRegion source, std::uint64_t offset, std::uint64_t bytes) {
  if (offset <= source.size && bytes <= source.size - offset) return;
  throw Error(Status::out_of_bounds,
              fmt::format("{} of {} bytes at offset {} do not fit their region of {} bytes", what, bytes,
                          offset, source.size));
}

void check_terms(const EmbeddingChunk& chunk, const std::string& model, const EmbeddingTerms& terms) {
  check_same_model(model, terms.model);
  check_same("hidden", chunk.hidden, terms.hidden);
  check_same("dtype", to_string(chunk.dtype), to_string(terms.dtype));
  check_same("rows", chunk.rows, terms.rows);
  if (!terms.any_levels)
    check_same("deepstack_levels", chunk.deepstack ? chunk.deepstack->levels : 0, terms.levels);
}

void add_rows(Batch& batch, std::string_view what, LocalRegion source, std::uint64_t offset,
              std::uint64_t row_bytes, Shard shard, const Extent& slot) {
  const std::uint64_t bytes = shard.count * row_bytes;
  if (slot.end < slot.begin || bytes > slot.size()) {
    throw Error(Status::too_large,
                fmt::format("{} of {} bytes do not fit a slot of {} bytes", what, bytes, slot.size()));
  }
  batch.add(source, RemoteRegion{.id = slot.region},
            Copy{offset + shard.start * row_bytes, slot.begin, bytes});
}

Delivery deliver(const EmbeddingChunk& chunk, const EmbeddingTerms& terms, const Ask& ask) {
  const Shard shard = terms.shard ? shard_of(chunk.rows, ask.fanout.tp_size, ask.rank) : Shard{0, chunk.rows};
  const std::uint64_t row_bytes = tensor_bytes(1, chunk.hidden, chunk.dtype);
  Delivery delivery;
  add_rows(delivery.batch, "rows", chunk.source, chunk.offset, row_bytes, shard, terms.slot);
  if (const auto& deepstack = chunk.deepstack) {
    add_rows(delivery.batch, "deepstack rows", deepstack->source, deepstack->offset,
             row_bytes * deepstack->levels, shard, terms.deepstack_slot);
    delivery.note = std::to_string(deepstack->levels);
  }
  return delivery;
}

}  // namespace

std::uint64_t tensor_bytes(std::uint64_t rows, std::uint32_t hidden, DType dtype, std::uint32_t levels) {
  std::uint64_t bytes = 0;
  const bool wraps = __builtin_mul_overflow(std::uint64_t{hidden} * levels, rows, &bytes) ||
                     __builtin_mul_overflow(bytes, size_of(dtype), &bytes);
  return wraps ? std::numeric_limits<std::uint64_t>::max() : bytes;
}

Chunk plan_embedding(const EmbeddingChunk& chunk, const std::string& model) {
  if (chunk.hidden == 0) throw Error(Status::invalid_argument, "hidden must be positive");
  check_source("rows", chunk.source, chunk.offset, tensor_bytes(chunk.rows, chunk.hidden, chunk.dtype));
  if (const auto& deepstack = chunk.deepstack) {
    if (deepstack->levels == 0)
      throw Error(Status::invalid_argument, "deepstack rows need at least one level");
    check_source("deepstack rows", deepstack->source, deepstack->offset,
                 tensor_bytes(chunk.rows, chunk.hidden, chunk.dtype, deepstack->levels));
  }
  return {[chunk, model](std::span<const Ask* const> asks, std::any&) {
    std::vector<Delivery> deliveries;
    std::optional<bool> sharding;
    for (const Ask* ask : asks) {
      const auto terms = decode_terms<EmbeddingTerms>(*ask);
      check_terms(chunk, model, terms);
      if (std::exchange(sharding, terms.shard).value_or(terms.shard) != terms.shard) {
        throw Error(Status::mismatch, "the receiving ranks differ in whether they shard");
      }
      deliveries.push_back(deliver(chunk, terms, *ask));
    }
    return deliveries;
  }};
}

}  // namespace control
}  // namespace kvferry
