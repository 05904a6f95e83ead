#include "bootstrap/routes.hpp"

#include <fmt/core.h>

namespace kvferry::bootstrap {

void Routes::put(const Registration& registration, Time now) {
  if (nodes_.size() >= max_nodes && !nodes_.contains(registration.node)) {
    throw Error(Status::unavailable, fmt::format("the server already has {} nodes", max_nodes));
  }
  const NodeFacts& said = registration.facts;
  auto& [node, expires] = nodes_.try_emplace(registration.node, Entry{{said}, now}).first->second;
  if (const std::string none = NodeFacts().cache; node.facts.cache == none) {
    node.facts.cache = said.cache;
  } else if (said.cache != none && said.cache != node.facts.cache) {
    throw Error(Status::mismatch, "cache_layout or cache_fields_by_stage differs from another rank's");
  }
  if (said.world_size == node.facts.world_size && said.dp_size == node.facts.dp_size)
    expires = now + lifetime;
  if (!registration.address) return;
  const std::uint32_t group_size = said.world_size / said.dp_size;
  const std::uint32_t rank = registration.engine_rank;
  node.ranks[{rank / group_size, rank % group_size}] = *registration.address;
}

const Node* Routes::find(const std::string& name) const {
  const auto found = nodes_.find(name);
  return found == nodes_.end() ? nullptr : &found->second.node;
}

void Routes::expire(Time now) {
  std::erase_if(nodes_, [&](const auto& entry) { return entry.second.expires <= now; });
}

}  // namespace kvferry::bootstrap
