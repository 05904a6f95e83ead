#include "transport/cuda/borrower.hpp"

#include <fmt/core.h>
#include <sys/socket.h>

#include <array>
#include <limits>

#include "kvferry/detail/wire.hpp"
#include "transport/cuda/resident.hpp"
#include "transport/cuda/sharing.hpp"
#include "transport/parts.hpp"

namespace kvferry::cuda {

using namespace link_messages;

class Borrower::GpuPull final : public Pull {
 public:
  GpuPull(Borrower& borrower, const Pieces& source, Access& destination, Place gpu)
      : borrower_(borrower),
        destination_(destination),
        gpu_(gpu),
        sources_(source),
        destinations_(destination.pieces()),
        left_(destination.bytes()) {}

  bool advance() override {
    Pending& oldest = launched_[turn_ % launched_.size()];  // Bounds the tables that wait on the GPU.
    if (!oldest.done()) return false;
    ++turn_;
    const std::size_t first_field = destinations_.next_field();
    const Pieces& from = sources_.next();
    const Pieces& to = destinations_.next();

    const std::lock_guard lock(borrower_.mutex_);
    bases_.clear();
    for (const Pieces::Field& field : from.fields) {
      bases_.push_back(address_of(borrower_.mapping(field.region, gpu_).data()));
    }
    destination_.launch(oldest, destination_.region(0).device->station().incoming, [&](Mover& mover) {
      const DeviceSide source = mover.upload(from, bases_);
      const DeviceSide target = mover.upload(to, destination_.bases().subspan(first_field, to.fields.size()));
      if (source.bytes() != target.bytes()) throw_malformed_batch();
      mover.copy(source, target, {0, target.bytes()});
      left_ -= target.bytes();
    });
    return left_ == 0;
  }

 private:
  Borrower& borrower_;
  Access& destination_;
  const Place gpu_;
  Parts sources_;
  Parts destinations_;
  std::uint64_t left_;
  std::vector<std::uint64_t> bases_;
  std::array<Pending, staging_depth> launched_;
  std::size_t turn_ = 0;
};

const GpuMemory& Borrower::mapping(RegionId region, Place gpu) const {
  const auto found = mappings_.find({region, gpu});
  if (found == mappings_.end()) throw Error(Status::cancelled, "the writer's GPU memory is gone");
  return found->second;
}

// One bad address in a kernel would end all CUDA work in this process.
std::unique_ptr<Pull> Borrower::borrow(const Pieces& source, Access& destination) {
  const Measure size = measure(source);
  const Place gpu = whereabouts_of(destination.pieces()).place;
  if (gpu < 0 || size.bytes != destination.bytes() ||
      source.spans.size() != destination.pieces().spans.size()) {
    throw_malformed_batch();
  }
  const std::lock_guard lock(mutex_);
  for (const Extent& extent : size.extents) check_within(extent, mapping(extent.region, gpu).size());
  return std::make_unique<GpuPull>(*this, source, destination, gpu);
}

void Borrower::on(GpuOffer& offer) {
  Descriptor lifeline = offer.with_lifeline ? peering_.take_passed() : Descriptor();
  const bool with_socket =
      !offer.description.empty() && wire::decode<Description>(offer.description).descriptor_count() > 0;
  const auto socket = std::make_shared<const Descriptor>(with_socket ? peering_.take_passed() : Descriptor());
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  offered_ = true;
  if (lifeline) lifeline_ = std::move(lifeline);
  if (with_socket) busy_socket_ = socket;
  peering_.chores.post(this, [self = shared_from_this(), offer = std::move(offer), socket] {
    GpuMapped answer{offer.region, offer.gpu};
    try {
      GpuMemory memory = self->map(offer, *socket);
      const std::lock_guard table(self->mutex_);
      self->mappings_.try_emplace({offer.region, offer.gpu}, std::move(memory));
    } catch (const Error& error) {
      answer.outcome = error.outcome();
    }
    self->peering_.tell(answer);
  });
}

GpuMemory Borrower::map(const GpuOffer& offer, const Descriptor& socket) const {
  if (peering_.stations.find(offer.gpu) == nullptr) {
    throw Error(Status::out_of_bounds, fmt::format("the target has no region on GPU {}", offer.gpu));
  }
  if (auto memory = borrow_locally(offer.local_key, offer.gpu)) return *std::move(memory);
  if (offer.description.empty()) {
    throw Error(
        Status::unavailable,
        "the source cannot be exported: it has to lie in one cudaMalloc block or in shareable VMM memory");
  }
  return import_gpu_memory(offer.gpu, offer.description, socket.get());
}

void Borrower::unmap(RegionId first, RegionId last) {
  Mappings gone;
  std::unique_lock lock(mutex_);
  for (auto next = mappings_.lower_bound({first, 0}); next != mappings_.end() && next->first.first <= last;) {
    gone.insert(mappings_.extract(next++));
  }
  lock.unlock();
  for (const auto& [key, memory] : gone) peering_.stations.find(key.second)->incoming.drain();
}

void Borrower::on(const GpuWithdrawn& news) {
  peering_.chores.post(this, [self = shared_from_this(), region = news.region] {
    self->unmap(region, region);
    self->peering_.tell(GpuUnmapped{region});
  });
}

void Borrower::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  if (!offered_) return;
  if (const auto socket = busy_socket_.lock()) shutdown(socket->get(), SHUT_RDWR);
  peering_.chores.post(this, [self = shared_from_this()] {
    self->unmap(0, std::numeric_limits<RegionId>::max());
    const std::lock_guard table(self->mutex_);
    if (self->lifeline_) shutdown(self->lifeline_.get(), SHUT_RDWR);  // A forked child may have a copy.
    self->lifeline_ = {};
  });
}

}  // namespace kvferry::cuda
