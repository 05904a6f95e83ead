// An engine's memory, links and threads.
#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "kvferry/config.hpp"
#include "transport/connector.hpp"
#include "transport/cuda/chores.hpp"
#include "transport/cuda/event_watch.hpp"
#include "transport/cuda/station.hpp"

namespace kvferry {

/// Any thread may call anything, with no mutex held.
class Hub {
 public:
  /// `user` hears nothing before start(), and must live until close() has returned. Throws Error.
  Hub(EngineConfig config, LinkUser& user);
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;
  ~Hub() { close(); }

  /// `on_tick` runs on the progress thread. Throws Error.
  void start(std::function<void()> on_tick);
  /// Ends every transfer, fences every link and stops the threads. Later transfers fail at once.
  void close();

  /// Peers on this host map `shared_file`, if it is not -1. Throws Error.
  RegionId add_region(std::span<std::byte> bytes, std::string name, int shared_file);
  void remove_region(RegionId region);

  /// Our link to that HOST:PORT, which is dialed now if there is none.
  std::shared_ptr<Link> link_to(const std::string& address);
  [[nodiscard]] bool is_linked_to_any(std::span<const std::string> addresses) const;
  /// Null once it has closed.
  [[nodiscard]] std::shared_ptr<Link> find(LinkId link) const;
  [[nodiscard]] std::vector<std::shared_ptr<Link>> links() const;

  [[nodiscard]] const EngineConfig& config() const { return config_; }
  [[nodiscard]] const Secret& secret() const { return secret_; }
  [[nodiscard]] const Address& address() const { return address_; }
  Counters& counters() { return counters_; }
  Registry& registry() { return registry_; }
  Reactor& reactor() { return reactor_; }
  cuda::EventWatch& event_watch() { return *event_watch_; }

 private:
  std::shared_ptr<Link> add_link(const std::string& key, std::string peer);
  bool retire(const std::string& origin);
  void tick(Clock::time_point now);

  const EngineConfig config_;
  const Secret secret_;
  LinkUser& user_;
  Counters counters_;
  shm::RingBudget ring_budget_;
  std::unique_ptr<Fabric> fabric_;
  std::string why_no_fabric_;
  cuda::Stations stations_;
  Registry registry_;
  Reactor reactor_;
  const std::shared_ptr<cuda::EventWatch> event_watch_ = std::make_shared<cuda::EventWatch>();
  Address address_;

  mutable std::mutex mutex_;
  bool closed_ = false;
  LinkId last_link_ = 0;
  std::unordered_map<LinkId, std::shared_ptr<Link>> links_;
  // The newest link for each address that we dialed, and for each origin that dialed us.
  std::unordered_map<std::string, std::shared_ptr<Link>> newest_;
  std::unique_ptr<Connector> connector_;
  cuda::Chores chores_;
};

}  // namespace kvferry
