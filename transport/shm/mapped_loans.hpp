#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "transport/loans.hpp"
#include "transport/shm/shared_file.hpp"

namespace kvferry::shm {

/// Lends allocated memory by passing its file over the pipe's Unix socket, once for each region.
class MappedLoans final : public Loans {
 public:
  /// Each holds the id of the transfer on loan, or 0. Whichever side first swaps it to 0 has decided.
  using Claims = std::array<std::atomic<std::uint64_t>, 128>;

  MappedLoans(int socket, std::shared_ptr<Claims> ours, Claims& theirs)
      : socket_(socket), our_claims_(std::move(ours)), their_claims_(theirs) {}

  std::optional<Claim> lend(Access& source, TransferId transfer) override;
  std::optional<Claim> claim(Access& source, TransferId transfer) override;
  std::unique_ptr<Pull> borrow(Claim claim, TransferId transfer, const Pieces& source, Access& destination,
                               Stores stores) override;
  void confirm(Claim claim, TransferId transfer) override;
  bool forget_ours(RegionId region) override;
  void forget_theirs(RegionId region) override;
  bool pass(const Descriptor& descriptor) override;
  Descriptor take_passed() override;

  /// Empties the socket, mapping the regions in it. False once the peer has gone.
  bool take_parcels();

 private:
  bool share(const RegionRecord& region);

  const int socket_;
  const std::shared_ptr<Claims> our_claims_;
  Claims& their_claims_;

  std::mutex mutex_;
  std::unordered_set<RegionId> shared_;
  std::unordered_map<RegionId, std::shared_ptr<const Mapping>> mapped_;
  std::deque<Descriptor> passed_;
};

}  // namespace kvferry::shm
