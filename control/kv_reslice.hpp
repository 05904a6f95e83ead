// Turns "these tokens and heads of these layers" into the fewest and longest pieces that two layouts allow.
#pragma once

#include <span>

#include "control/kv_terms.hpp"
#include "kvferry/batch.hpp"

namespace kvferry::control {

struct LayerPair {
  const KvLayer* source = nullptr;
  const LayerTerms* destination = nullptr;
};

struct Slice {
  const KvPart& source;
  const TokenPages& source_pages;
  const PartTerms& destination;
  Interval tokens;                ///< Within both sides' lists.
  std::uint64_t source_head = 0;  ///< The first, counted on each rank.
  std::uint64_t destination_head = 0;
  std::uint32_t heads = 0;
};

/// Adds at most three groups: a first page that is part used, the whole pages, and a last one. Throws Error.
void add_slice(Batch& batch, const Slice& slice, std::span<const LayerPair> layers);

}  // namespace kvferry::control
