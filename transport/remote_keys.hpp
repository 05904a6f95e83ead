#pragma once

#include <unordered_map>
#include <vector>

#include "transport/transfer.hpp"

namespace kvferry {

/// What a direct lane has to know of the peer's regions. Not thread-safe.
class RemoteKeys {
 public:
  /// `port` is the peer's, for this link.
  void learn(const std::vector<RegionFacts>& regions, std::size_t port);
  void forget(RegionId region) { regions_.erase(region); }

  [[nodiscard]] std::vector<RegionId> unknown(const Pieces& remote) const;
  /// Checks the bounds, as the target cannot, and fills in the addresses and keys. Throws Error.
  void resolve(Transfer& transfer) const;

 private:
  struct Known {
    std::uint64_t address;
    std::uint64_t size;
    std::uint32_t key;
  };

  std::unordered_map<RegionId, Known> regions_;
};

}  // namespace kvferry
