// What a fan-out moves, as one rank sees it. No I/O. Everything throws Error for a call that is wrong.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "kvferry/fanout.hpp"
#include "kvferry/pieces.hpp"

namespace kvferry::fanout {

/// What one rank gives to the others. Ranks with equal subjects have sides of equal shape and byte order.
struct Share {
  std::uint32_t root = 0;
  Pieces destination{};  ///< Empty on a root that keeps no copy.
};

struct Plan {
  std::string subject{};
  std::vector<Share> shares{};  ///< None is empty, and their roots differ.
  Pieces source{};              ///< Of this rank's own share.
};

struct Place {
  std::uint32_t rank = 0;
  std::uint32_t size = 1;
};

using Caches = std::map<std::string, KvLayout>;

Plan plan_broadcast(Place place, const Caches& caches, const Broadcast& broadcast);
Plan plan_reassembly(Place place, const EmbeddingReceiverConfig& config, std::span<const WholeItem> items);
Plan plan_replication(Place place, const Caches& caches, const std::string& cache, const KvRequest& request,
                      std::optional<LayerRange> layers);
KvRequest share_of(Place place, const Caches& caches, const std::string& cache, KvRequest request);

/// Joins repeats that are contiguous into longer pieces. The byte order stays.
void merge_repeats(Pieces& side);
/// The same for two sides, which keep equal shapes, and change their order together if that helps.
void merge_repeats(Pieces& one, Pieces& other);

}  // namespace kvferry::fanout
