#include "transport/verbs/fabric.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include "support/log.hpp"
#include "transport/verbs/endpoint.hpp"
#include "transport/verbs/gpu_direct.hpp"
#include "transport/verbs/lane.hpp"
#include "transport/verbs/ports.hpp"

namespace kvferry::verbs {
namespace {

void check_range(const char* setting, int value, int least, int most) {
  if (value >= least && value <= most) return;
  throw Error(Status::invalid_argument, fmt::format("the verbs setting {} is {}, and must be from {} to {}",
                                                    setting, value, least, most));
}

void check(const VerbsConfig& config) {
  check_range("gid_index", config.gid_index.value_or(0), 0, max_gid_index);
  check_range("traffic_class", config.traffic_class, 0, 255);
  check_range("service_level", config.service_level, 0, 15);
  check_range("pkey_index", config.pkey_index, 0, 65535);
  check_range("queue_pairs", config.queue_pairs, 1, max_queue_pairs);
  check_range("ack_timeout", config.ack_timeout, 1, 31);  // With 0, a lost packet is never sent again.
  check_range("pack_threshold", config.pack_threshold, 0, 1 << 20);
  check_range("max_mtu", config.max_mtu, 256, 4096);
}

// It fails once anything else in the process has registered memory, which must not stop us.
void protect_from_fork(const Api& api) {
  static std::mutex mutex;  // libibverbs has none around this, and engines may start on several threads.
  const std::lock_guard lock(mutex);
  if (api.is_fork_initialized != nullptr && api.is_fork_initialized() != IBV_FORK_DISABLED) return;
  if (const int error = api.fork_init(); error != 0) {
    log::warning(
        "ibv_fork_init failed ({}), so on this kernel a fork() may corrupt RDMA transfers; set "
        "RDMAV_FORK_SAFE=1 if the process forks",
        error_text(error));
  }
}

struct Keys final : FabricKeys {
  struct Registration {
    std::shared_ptr<Device> device;
    Owned<ibv_mr> region;
  };
  std::vector<Registration> registrations;
};

class VerbsFabric final : public Fabric {
 public:
  VerbsFabric(std::vector<Port> ports, VerbsConfig config, Counters& counters)
      : ports_(std::move(ports)), config_(std::move(config)), counters_(counters) {
    for (const Port& port : ports_) {
      if (std::ranges::count(devices_, port.device) == 0) devices_.push_back(port.device);
    }
  }

  [[nodiscard]] std::size_t port_count() const override { return ports_.size(); }
  [[nodiscard]] std::string port_name(std::size_t port) const override { return ports_.at(port).name(); }

  std::unique_ptr<FabricKeys> enroll(std::span<std::byte> bytes) override {
    return enroll_by(bytes, [&](const Device& device) { return device.register_shared(bytes); });
  }

  std::unique_ptr<FabricKeys> enroll_gpu(std::span<std::byte> bytes,
                                         const cuda::MemoryFacts& facts) override {
    nearest_port_ = verbs::nearest_port(ports_, *facts.gpu);
    try {
      return enroll_by(bytes, [&](const Device& device) { return register_gpu(device, bytes, facts); });
    } catch (const Error& error) {
      log::at(told_of_staging_.exchange(true) ? log::Level::debug : log::Level::warning,
              "no GPUDirect, so verbs stages GPU memory through the host: {}", error.what());
      return nullptr;
    }
  }

  [[nodiscard]] std::optional<std::size_t> nearest_port() const override {
    const std::size_t port = nearest_port_;
    return port < ports_.size() ? std::optional(port) : std::nullopt;
  }

  std::shared_ptr<DirectLane> make_lane(std::size_t port) override {
    return verbs::make_lane(ports_.at(port), port, config_, counters_);
  }

  void tick() override {
    for (const auto& device : devices_) device->tick();
  }

 private:
  std::unique_ptr<FabricKeys> enroll_by(std::span<std::byte> bytes, auto register_on) {
    auto keys = std::make_unique<Keys>();
    keys->local.resize(ports_.size());
    keys->remote.resize(ports_.size());
    if (bytes.empty()) return keys;  // Devices refuse it, and no transfer can name it.
    for (const auto& device : devices_) {
      Owned<ibv_mr> region = register_on(*device);
      for (std::size_t port = 0; port < ports_.size(); ++port) {
        if (ports_[port].device != device) continue;
        keys->local[port] = region->lkey;
        keys->remote[port] = region->rkey;
      }
      keys->registrations.push_back({device, std::move(region)});
    }
    return keys;
  }

  const std::vector<Port> ports_;
  std::vector<std::shared_ptr<Device>> devices_;
  const VerbsConfig config_;
  Counters& counters_;
  std::atomic<std::size_t> nearest_port_ = SIZE_MAX;
  std::atomic<bool> told_of_staging_ = false;
};

}  // namespace

std::unique_ptr<Fabric> open_fabric(const VerbsConfig& config, Counters& counters) {
  check(config);  // A bad setting is reported on machines without the library too.
  return open_fabric(load_api(), config, counters);
}

std::unique_ptr<Fabric> open_fabric(const Api& api, const VerbsConfig& config, Counters& counters) {
  check(config);
  raise_memlock_limit();
  protect_from_fork(api);
  return std::make_unique<VerbsFabric>(open_ports(api, config), config, counters);
}

}  // namespace kvferry::verbs
