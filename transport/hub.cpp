#include "transport/hub.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "support/log.hpp"
#include "transport/cuda/resident.hpp"
#include "transport/enroll.hpp"
#include "transport/verbs/fabric.hpp"

namespace kvferry {
namespace {

const Outcome engine_closed{Status::cancelled, "the engine was closed"};

EngineConfig checked(EngineConfig config) {
  Deadlines& all = config.deadlines;
  for (const auto& [name, value] : {std::pair{"space", &all.space},
                                    {"peer", &all.peer},
                                    {"transfer", &all.transfer},
                                    {"connect", &all.connect},
                                    {"silence", &all.silence},
                                    {"fence", &all.fence}}) {
    if (value->count() <= 0) {
      throw Error(Status::invalid_argument, fmt::format("the {} deadline must be positive", name));
    }
    *value = std::min(*value, for_ever);
  }
  config.ring_budget = std::min<std::uint64_t>(config.ring_budget, std::numeric_limits<std::int64_t>::max());
  return config;
}

}  // namespace

Hub::Hub(EngineConfig config, LinkUser& user)
    : config_(checked(std::move(config))),
      secret_(config_.secret),
      user_(user),
      ring_budget_(static_cast<std::int64_t>(config_.ring_budget)),
      stations_(config_.ring_budget) {
  if (config_.transport == Transport::cuda) cuda::count_gpus();  // Throws if there is none.
  if (config_.transport != Transport::automatic && config_.transport != Transport::verbs) return;
  try {
    fabric_ = verbs::open_fabric(config_.verbs, counters_);
  } catch (const Error& error) {
    if (config_.transport == Transport::verbs || error.status() != Status::unavailable) throw;
    why_no_fabric_ = error.what();
    log::at(config_.verbs.devices.empty() ? log::Level::info : log::Level::warning, "verbs is off: {}",
            why_no_fabric_);
  }
}

void Hub::start(std::function<void()> on_tick) {
  const auto accepted = [this](const std::string& origin, std::string peer, Connection connection) {
    std::unique_lock lock(mutex_);
    if (closed_) return;
    const std::shared_ptr<Link> link = add_link(origin, std::move(peer));
    lock.unlock();
    link->open(std::move(connection));
  };
  connector_ = std::make_unique<Connector>(
      Connector::Context{config_, secret_, counters_, ring_budget_, fabric_.get(), why_no_fabric_,
                         [this](const std::string& origin) { return retire(origin); }, accepted});
  address_ = connector_->address();
  reactor_.start([this, on_tick = std::move(on_tick)](Clock::time_point now) {
    on_tick();
    tick(now);
  });
}

void Hub::close() {
  std::unique_lock lock(mutex_);
  if (std::exchange(closed_, true)) return;
  std::unique_ptr<Connector> connector = std::move(connector_);
  lock.unlock();
  connector.reset();

  const auto all = links();
  for (const auto& link : all) link->close(engine_closed);
  for (const auto& link : all) link->wait_until_closed();
  reactor_.stop();
  chores_.wait();
}

RegionId Hub::add_region(std::span<std::byte> bytes, std::string name, int shared_file) {
  RegionRecord record = enroll(bytes, fabric_.get(), stations_);
  record.name = std::move(name);
  record.shared_file = shared_file;
  return registry_.add(std::move(record));
}

void Hub::remove_region(RegionId region) {
  const Registry::Removed removed = registry_.remove(region);
  for (const auto& link : links()) link->on_region_removed(region);
  // Dropping the keys stops the NIC for certain, but breaks a link that still has work posted with them.
  const Clock::time_point deadline = deadline_after(config_.deadlines.fence);
  registry_.wait_until_unpinned(region, deadline);
  if (removed && removed.mapped().device) removed.mapped().device->wait_for_importers(deadline);
}

std::shared_ptr<Link> Hub::add_link(const std::string& key, std::string peer) {
  const Link::Context context{reactor_,  registry_, counters_, user_, config_.deadlines.silence,
                              stations_, chores_};
  auto link = std::make_shared<Link>(context, ++last_link_, std::move(peer));
  links_.emplace(link->id(), link);
  return newest_[key] = link;
}

std::shared_ptr<Link> Hub::link_to(const std::string& address) {
  std::unique_lock lock(mutex_);
  if (const auto found = newest_.find(address); found != newest_.end()) {
    if (!found->second->closing() || closed_) return found->second;
  }
  Address parsed = parse_address(address);
  std::shared_ptr<Link> link = add_link(address, address);
  if (!closed_) {
    connector_->dial(std::move(parsed), link);
  } else {
    link->close(engine_closed);  // Nothing waits on it yet, so nothing calls back.
  }
  return link;
}

bool Hub::is_linked_to_any(std::span<const std::string> addresses) const {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(addresses, [&](const std::string& address) {
    const auto found = newest_.find(address);
    return found != newest_.end() && !found->second->closing();
  });
}

bool Hub::retire(const std::string& origin) {
  std::unique_lock lock(mutex_);
  const auto found = newest_.find(origin);
  if (found == newest_.end()) return true;
  const std::shared_ptr<Link> earlier = found->second;
  lock.unlock();
  earlier->close({Status::peer_lost, "the peer gave up on the link and connected again"});
  return earlier->closed();
}

std::shared_ptr<Link> Hub::find(LinkId link) const {
  const std::lock_guard lock(mutex_);
  const auto found = links_.find(link);
  return found == links_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<Link>> Hub::links() const {
  const std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Link>> all;
  all.reserve(links_.size());
  for (const auto& [id, link] : links_) all.push_back(link);
  return all;
}

void Hub::tick(Clock::time_point now) {
  if (fabric_) fabric_->tick();
  const auto all = links();
  for (const auto& link : all) link->tick(now);
  const auto is_closed = [](const auto& entry) { return entry.second->closed(); };
  const std::lock_guard lock(mutex_);
  if (std::erase_if(links_, is_closed) > 0) std::erase_if(newest_, is_closed);
}

}  // namespace kvferry
