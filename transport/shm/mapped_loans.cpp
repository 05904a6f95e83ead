#include "transport/shm/mapped_loans.hpp"

#include <algorithm>
#include <vector>

#include "support/log.hpp"
#include "support/passing.hpp"
#include "transport/copy.hpp"

namespace kvferry::shm {
namespace {

// Any other parcel is labelled with the region whose file it holds.
constexpr std::uint64_t doorbell_label = 0;
constexpr std::uint64_t passed_label = 1;

[[noreturn]] void throw_withdrawn() {
  throw Error(Status::cancelled, "the writer took its source back before it had been read");
}

class MappedPull final : public Pull {
 public:
  MappedPull(std::atomic<std::uint64_t>& claim, TransferId transfer,
             std::vector<std::shared_ptr<const Mapping>> mappings, const Pieces& source, Access& destination,
             Stores stores)
      : claim_(claim), transfer_(transfer), mappings_(std::move(mappings)), stores_(stores) {
    for (const auto& mapping : mappings_) {
      bases_.push_back(reinterpret_cast<std::uint64_t>(mapping->bytes().data()));
    }
    sides_ = PairCursor(Cursor(source, bases_), destination.cursor());
  }

  bool advance() override {
    constexpr std::uint64_t slice_bytes = 512 << 10;
    if (claim_ != transfer_) throw_withdrawn();
    copy(sides_, slice_bytes, stores_);
    return sides_.done();
  }

 private:
  std::atomic<std::uint64_t>& claim_;
  const TransferId transfer_;
  const std::vector<std::shared_ptr<const Mapping>> mappings_;
  const Stores stores_;
  std::vector<std::uint64_t> bases_;
  PairCursor sides_;
};

}  // namespace

std::optional<Loans::Claim> MappedLoans::lend(Access& source, TransferId transfer) {
  // Small pieces are bound by cache misses, and through the ring two cores share those.
  constexpr std::uint64_t min_piece_bytes = 2 << 10;
  if (source.bytes() / source.piece_count() < min_piece_bytes) return std::nullopt;
  std::unique_lock lock(mutex_);
  for (std::size_t field = 0; field < source.pieces().fields.size(); ++field) {
    if (!share(source.region(field))) return std::nullopt;
  }
  lock.unlock();
  return claim(source, transfer);
}

std::optional<Loans::Claim> MappedLoans::claim(Access& source, TransferId transfer) {
  const std::lock_guard lock(mutex_);
  auto* const claim = std::ranges::find(*our_claims_, 0U, [](const auto& word) { return word.load(); });
  if (claim == our_claims_->end()) return std::nullopt;
  *claim = transfer;
  source.lend({our_claims_, claim}, transfer);
  return static_cast<Claim>(claim - our_claims_->begin());
}

bool MappedLoans::share(const RegionRecord& region) {
  if (shared_.contains(region.id)) return true;
  if (region.shared_file < 0 || !send_parcel(socket_, region.id, region.shared_file)) return false;
  shared_.insert(region.id);
  return true;
}

std::unique_ptr<Pull> MappedLoans::borrow(Claim claim, TransferId transfer, const Pieces& source,
                                          Access& destination, Stores stores) {
  const Measure size = measure(source);
  if (claim >= their_claims_.size() || transfer == 0 || size.bytes != destination.bytes()) {
    throw_malformed_batch();
  }
  std::vector<std::shared_ptr<const Mapping>> mappings;
  std::unique_lock lock(mutex_);
  for (const Extent& extent : size.extents) {
    if (!mapped_.contains(extent.region)) {  // Its file was sent before the loan, so it is in the socket.
      lock.unlock();
      take_parcels();
      lock.lock();
    }
    const auto found = mapped_.find(extent.region);
    if (found == mapped_.end()) {
      throw Error(Status::failed, "the writer's memory is gone, or the target is out of descriptors");
    }
    check_within(extent, found->second->bytes().size());
    mappings.push_back(found->second);
  }
  return std::make_unique<MappedPull>(their_claims_.at(claim), transfer, std::move(mappings), source,
                                      destination, stores);
}

void MappedLoans::confirm(Claim claim, TransferId transfer) {
  if (claim >= their_claims_.size() || !their_claims_.at(claim).compare_exchange_strong(transfer, 0))
    throw_withdrawn();
}

bool MappedLoans::forget_ours(RegionId region) {
  const std::lock_guard lock(mutex_);
  return shared_.erase(region) > 0;
}

void MappedLoans::forget_theirs(RegionId region) {
  take_parcels();
  const std::lock_guard lock(mutex_);
  mapped_.erase(region);
}

bool MappedLoans::pass(const Descriptor& descriptor) {
  return send_parcel(socket_, passed_label, descriptor.get());
}

Descriptor MappedLoans::take_passed() {
  take_parcels();
  const std::lock_guard lock(mutex_);
  if (passed_.empty()) return {};
  Descriptor oldest = std::move(passed_.front());
  passed_.pop_front();
  return oldest;
}

bool MappedLoans::take_parcels() {
  const std::lock_guard lock(mutex_);
  try {
    while (std::optional<Parcel> parcel = receive_parcel(socket_)) {
      if (parcel->label == passed_label) {
        passed_.push_back(std::move(parcel->descriptor));
      } else if (parcel->label != doorbell_label) {
        mapped_[parcel->label] = std::make_shared<Mapping>(parcel->descriptor, Mapping::Rights::read);
      }
    }
    return true;
  } catch (const Error& error) {
    if (error.status() != Status::peer_lost) log::warning("{}", error.what());
    return false;
  }
}

}  // namespace kvferry::shm
