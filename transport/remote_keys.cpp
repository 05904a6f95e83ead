#include "transport/remote_keys.hpp"

#include <algorithm>

namespace kvferry {

void RemoteKeys::learn(const std::vector<RegionFacts>& regions, std::size_t port) {
  for (const RegionFacts& region : regions) {
    if (port < region.keys.size()) regions_[region.id] = {region.address, region.size, region.keys[port]};
  }
}

std::vector<RegionId> RemoteKeys::unknown(const Pieces& remote) const {
  std::vector<RegionId> missing;
  for (const Pieces::Field& field : remote.fields) {
    if (!regions_.contains(field.region)) missing.push_back(field.region);
  }
  std::ranges::sort(missing);
  missing.erase(std::unique(missing.begin(), missing.end()), missing.end());
  return missing;
}

void RemoteKeys::resolve(Transfer& transfer) const {
  for (const Extent& extent : measure(*transfer.spec.remote).extents) {
    const auto found = regions_.find(extent.region);
    if (found == regions_.end()) throw_unregistered(extent.region);
    check_within(extent, found->second.size);
    transfer.remote_bases.push_back(found->second.address);
    transfer.remote_keys.push_back(found->second.key);
  }
}

}  // namespace kvferry
