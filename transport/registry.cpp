#include "transport/registry.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "support/secret.hpp"
#include "transport/cuda/resident.hpp"

namespace kvferry {

Access::Access(Registry& registry, const Pieces& pieces, WindowId window, LinkId link)
    : registry_(registry), pieces_(pieces), window_(window), measure_(measure(pieces)) {
  bases_.reserve(pieces.fields.size());
  regions_.reserve(pieces.fields.size());
  registry_.admit(*this, link);
  if (!on_device_) return;
  try {
    if (const auto entered = enter()) cuda::check_mapped(*this, measure_.extents);
  } catch (const Error&) {
    registry_.dismiss(*this);
    throw;
  }
}

Access::~Access() {
  if (on_device_) {
    revoke();
    launched().wait();
  }
  registry_.dismiss(*this);
}

std::unique_lock<std::mutex> Access::enter_or_throw() {
  std::unique_lock entered = enter();
  if (!entered) throw Error(revoked_outcome());
  return entered;
}

bool Access::settled() {
  const std::lock_guard lock(slice_);
  return launched_.done();
}

cuda::Pending Access::launched() {
  const std::lock_guard lock(slice_);
  return launched_;
}

std::unique_lock<std::mutex> Access::enter() {
  // Checked before locking too, so that a busy copier cannot starve revoke().
  if (revoked_) return {};
  std::unique_lock lock(slice_);
  if (revoked_) return {};
  return lock;
}

void Access::revoke() {
  revoked_ = true;
  const std::lock_guard lock(slice_);
  withdraw();
}

Outcome Access::revoked_outcome() {
  return {Status::cancelled, "the memory was unregistered or taken back during the transfer"};
}

void Access::lend(std::shared_ptr<std::atomic<std::uint64_t>> claim, std::uint64_t offer) {
  claim_ = std::move(claim);
  offer_ = offer;
}

void Access::withdraw() {
  std::uint64_t expected = offer_;
  if (claim_) claim_->compare_exchange_strong(expected, 0);
  claim_.reset();
}

bool Access::uses(RegionId region) const {
  return std::ranges::count(measure_.extents, region, &Extent::region) > 0;
}

// Ids start at random, so that one from an earlier incarnation names nothing here.
Registry::Registry() : last_region_(random_number() >> (65 - region_serial_bits)) {}

RegionId Registry::add(RegionRecord record) {
  Whereabouts where;
  if (record.device) {
    const cuda::MemoryFacts& facts = record.device->facts();
    where = {facts.gpu->ordinal, !record.keys, facts.vmm};
  }
  const std::lock_guard lock(mutex_);
  const RegionId id = record.id = make_region_id(++last_region_, where);
  regions_.emplace(id, std::move(record));
  return id;
}

cuda::Pending Registry::revoke_if(auto chosen) {
  cuda::Pending kernels;
  for (Access* access : accesses_) {
    if (!chosen(*access)) continue;
    access->revoke();
    if (access->on_device_) kernels.join(access->launched());
  }
  return kernels;
}

Registry::Removed Registry::remove(RegionId region) {
  std::unique_lock lock(mutex_);
  cuda::Pending kernels = revoke_if([&](const Access& access) { return access.uses(region); });
  Removed removed = regions_.extract(region);
  lock.unlock();
  kernels.wait();
  return removed;
}

bool Registry::wait_until_unpinned(RegionId region, Clock::time_point deadline) {
  const auto pins = [&](const Access* access) { return access->pinned_ && access->uses(region); };
  std::unique_lock lock(mutex_);
  return unpinned_.wait_until(lock, deadline, [&] { return std::ranges::none_of(accesses_, pins); });
}

std::vector<RegionFacts> Registry::describe(std::span<const RegionId> regions) const {
  std::vector<RegionFacts> facts;
  const auto add_facts = [&](const RegionRecord& record) {
    facts.push_back({record.id, reinterpret_cast<std::uint64_t>(record.bytes.data()), record.bytes.size(),
                     record.name, record.keys ? record.keys->remote : std::vector<std::uint32_t>()});
  };
  const std::lock_guard lock(mutex_);
  if (regions.empty()) {
    for (const auto& [id, record] : regions_) add_facts(record);
  }
  for (const RegionId id : regions) {
    if (const auto found = regions_.find(id); found != regions_.end()) add_facts(found->second);
  }
  std::ranges::sort(
      facts, {}, [](const RegionFacts& region) { return region.id % (RegionId{1} << region_serial_bits); });
  return facts;
}

void Registry::open_window(WindowId window, LinkId link, std::vector<Extent> extents) {
  const std::lock_guard lock(mutex_);
  windows_.emplace(window, Window{link, std::move(extents)});
}

cuda::Pending Registry::close_window(WindowId window) {
  const std::lock_guard lock(mutex_);
  windows_.erase(window);
  return revoke_if([&](const Access& access) { return access.window_ == window; });
}

void Registry::admit(Access& access, LinkId link) {
  const std::lock_guard lock(mutex_);
  const Window* window = nullptr;
  if (access.window_ != no_window) {
    const auto found = windows_.find(access.window_);
    if (found == windows_.end() || found->second.link != link) {
      throw Error(Status::cancelled, "the receiver has taken its grant back");
    }
    window = &found->second;
  }
  for (const Extent& extent : access.measure_.extents) {
    const auto found = regions_.find(extent.region);
    if (found == regions_.end()) throw_unregistered(extent.region);
    check_within(extent, found->second.bytes.size());
    const auto covers = [&](const Extent& granted) { return granted.contains(extent); };
    if (window != nullptr && std::ranges::none_of(window->extents, covers)) {
      throw Error(Status::out_of_bounds,
                  fmt::format("bytes {} to {} lie outside the grant", extent.begin, extent.end));
    }
    access.bases_.push_back(reinterpret_cast<std::uint64_t>(found->second.bytes.data()));
    access.regions_.push_back(&found->second);
    access.on_device_ = access.on_device_ || found->second.device;
  }
  access.place_ = accesses_.size();
  accesses_.push_back(&access);
}

void Registry::dismiss(Access& access) {
  const std::lock_guard lock(mutex_);
  access.withdraw();
  accesses_.back()->place_ = access.place_;
  accesses_[access.place_] = accesses_.back();
  accesses_.pop_back();
  if (access.pinned_ && access.revoked_) unpinned_.notify_all();
}

}  // namespace kvferry
