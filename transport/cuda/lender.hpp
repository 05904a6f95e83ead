// The writer's half of peering.hpp.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "transport/cuda/peering.hpp"
#include "transport/cuda/resident.hpp"
#include "transport/region_id.hpp"
#include "transport/registry.hpp"

namespace kvferry::cuda {

/// Any thread may call anything, with no mutex held.
class Lender : public std::enable_shared_from_this<Lender> {
 public:
  explicit Lender(Peering peering) : peering_(std::move(peering)) {}

  using Retry = std::function<void(const Outcome&)>;
  /// Nothing if the peer's GPU has not answered for every region of `source` yet. Then `retry` is called with
  /// the answer for one of them, unless the link closes first. Otherwise whether it has them all mapped.
  std::optional<Outcome> share(Access& source, Place gpu, Retry retry);
  /// One of our regions is gone.
  void withdraw(RegionId region);
  void close();

  void on(const link_messages::GpuMapped& answer);
  void on(const link_messages::GpuUnmapped& answer);

 private:
  struct Offer {
    std::optional<Outcome> answer;
    std::optional<Clock::time_point> expiry;  // Of a refusal.
    std::vector<Retry> waiting;
  };
  struct Loan {
    std::map<Place, Offer> offers;
    std::shared_ptr<Importer> importer;
  };

  Offer& offer_of(const RegionRecord& region, Place gpu);
  void send_offer(link_messages::GpuOffer offer, const Resident& resident, std::span<const std::byte> bytes,
                  std::optional<HandleKind> kind);
  void send_descriptors(const GpuExport& exported, const link_messages::GpuOffer& offer);
  [[nodiscard]] bool still_lent(RegionId region);

  const Peering peering_;
  std::mutex mutex_;
  bool closed_ = false;
  std::map<RegionId, Loan> loans_;
  std::map<RegionId, std::shared_ptr<Importer>> withdrawn_;
  std::shared_ptr<const Descriptor> lifeline_;
  Descriptor their_lifeline_;  // Until the first offer takes it along.
  std::weak_ptr<const Descriptor> busy_socket_;
};

}  // namespace kvferry::cuda
