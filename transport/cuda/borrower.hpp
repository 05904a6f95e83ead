// The target's half of peering.hpp.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <utility>

#include "transport/cuda/peering.hpp"
#include "transport/loans.hpp"
#include "transport/region_id.hpp"

namespace kvferry::cuda {

/// Any thread may call anything, with no mutex held.
class Borrower : public std::enable_shared_from_this<Borrower> {
 public:
  explicit Borrower(Peering peering) : peering_(std::move(peering)) {}

  /// The pull only launches kernels, which `destination` tracks. Both sides must outlive it. Throws Error.
  std::unique_ptr<Pull> borrow(const Pieces& source, Access& destination);
  void close();

  void on(link_messages::GpuOffer& offer);
  void on(const link_messages::GpuWithdrawn& news);

 private:
  class GpuPull;
  using Mappings = std::map<std::pair<RegionId, Place>, GpuMemory>;

  [[nodiscard]] GpuMemory map(const link_messages::GpuOffer& offer, const Descriptor& socket) const;
  void unmap(RegionId first, RegionId last);
  /// With the mutex held.
  [[nodiscard]] const GpuMemory& mapping(RegionId region, Place gpu) const;

  const Peering peering_;
  std::mutex mutex_;  // Held while launching, so a mapping that has left the table gets no more kernels.
  Mappings mappings_;
  Descriptor lifeline_;
  std::weak_ptr<const Descriptor> busy_socket_;
  bool offered_ = false;
  bool closed_ = false;
};

}  // namespace kvferry::cuda
