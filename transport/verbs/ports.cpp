#include "transport/verbs/ports.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "support/log.hpp"
#include "support/text.hpp"
#include "transport/verbs/queues.hpp"

namespace kvferry::verbs {
namespace {

constexpr int every_port = 0;

struct Wanted {
  std::string device;  // Folded.
  int port = every_port;
};

Wanted parse_wanted(const std::string& text) {
  const std::string name = folded(text);
  const std::size_t colon = name.find(':');
  Wanted wanted{name.substr(0, colon)};
  bool valid = !wanted.device.empty();
  if (colon != std::string::npos) {
    const char* const end = name.data() + name.size();
    valid = valid && std::from_chars(name.data() + colon + 1, end, wanted.port).ptr == end && wanted.port > 0;
  }
  if (valid) return wanted;
  throw Error(
      Status::invalid_argument,
      fmt::format("the RDMA device \"{}\" is not NAME or NAME:PORT, such as mlx5_0:1", printable(text)));
}

std::set<std::string> kernel_devices(const Api& api) {
  std::set<std::string> names;
  std::error_code missing;
  for (const auto& entry : std::filesystem::directory_iterator(api.kernel_devices, missing)) {
    names.insert(folded(entry.path().filename().string()));
  }
  return names;
}

[[noreturn]] void throw_no_provider(const std::set<std::string>& names) {
  throw Error(
      Status::unavailable,
      fmt::format("the kernel has {}, but libibverbs has no provider for it or cannot reach it; install "
                  "ibverbs-providers or the vendor's library, and give a container /dev/infiniband",
                  fmt::join(names, ", ")));
}

class PortSearch {
 public:
  PortSearch(const Api& api, const VerbsConfig& config)
      : api_(api), config_(config), list_(api.get_device_list(nullptr), api.free_device_list) {
    for (ibv_device** entry = list_.get(); entry != nullptr && *entry != nullptr; ++entry) {
      listed_.emplace(folded((*entry)->name), *entry);
    }
  }

  std::vector<Port> run(std::vector<Wanted> wanted) && {
    if (listed_.empty()) {
      if (const auto names = kernel_devices(api_); !names.empty()) throw_no_provider(names);
      throw Error(Status::unavailable, "this machine has no RDMA device");
    }
    if (wanted.empty()) {
      for (const auto& [name, device] : listed_) wanted.push_back({name});
    }
    for (const Wanted& one : wanted) {
      ibv_device& device = find(one.device);
      attempt([&] { add_ports(open(device), one.port); });
    }
    if (ports_.empty()) {
      throw Error(status_, fmt::format("no RDMA port is usable: {}", fmt::join(refusals_, "; ")));
    }
    // An idle port is normal, but not one that was asked for or that a setting rules out.
    const bool expected = config_.devices.empty() && status_ == Status::unavailable;
    for (const std::string& refusal : refusals_) {
      log::at(expected ? log::Level::info : log::Level::warning, "leaving out an RDMA port: {}", refusal);
    }
    return std::move(ports_);
  }

 private:
  [[nodiscard]] ibv_device& find(const std::string& name) const {
    if (const auto found = listed_.find(name); found != listed_.end()) return *found->second;
    if (kernel_devices(api_).contains(name)) throw_no_provider({name});
    std::vector<std::string> names;
    names.reserve(listed_.size());
    for (const auto& [key, device] : listed_) names.emplace_back(device->name);
    throw Error(Status::invalid_argument,
                fmt::format("there is no RDMA device named \"{}\"; this machine has {}", printable(name),
                            fmt::join(names, ", ")));
  }

  // One bad port does not rule out the others, unless it was named and a setting is wrong for it.
  void attempt(auto action) {
    try {
      action();
    } catch (const Error& error) {
      if (error.status() == Status::invalid_argument) {
        if (!config_.devices.empty()) throw;
        status_ = Status::invalid_argument;
      }
      refusals_.emplace_back(error.what());
    }
  }

  std::shared_ptr<Device> open(ibv_device& device) {
    // iWARP connects only through its own manager, and EFA and usNIC have no RC at all.
    if (device.transport_type != IBV_TRANSPORT_IB) {
      throw Error(
          Status::unavailable,
          fmt::format("{} has no reliable-connection (RC) support over InfiniBand or RoCE", device.name));
    }
    std::shared_ptr<Device>& opened = opened_[&device];
    if (!opened) opened = std::make_shared<Device>(api_, device);
    return opened;
  }

  void add_ports(const std::shared_ptr<Device>& device, int only) {
    const int count = device->limits().phys_port_cnt;
    if (only > count) {
      throw Error(Status::invalid_argument,
                  fmt::format("{} has no port {}; its last is {}", device->name(), only, count));
    }
    for (int number = 1; number <= count; ++number) {
      const Port port{device, static_cast<std::uint8_t>(number)};
      if ((only != every_port && only != number) || !tried_.insert(port.name()).second) continue;
      attempt([&] {
        const Queues trial(port, config_, nullptr);  // What fails here would fail for every peer.
        log::info("using RDMA port {}: {}", port.name(), describe(trial.local()));
        ports_.push_back(port);
      });
    }
  }

  const Api& api_;
  const VerbsConfig& config_;
  std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list_;
  std::map<std::string, ibv_device*> listed_;
  std::map<ibv_device*, std::shared_ptr<Device>> opened_;
  std::set<std::string> tried_;
  std::vector<Port> ports_;
  std::vector<std::string> refusals_;
  Status status_ = Status::unavailable;
};

}  // namespace

std::vector<Port> open_ports(const Api& api, const VerbsConfig& config) {
  std::vector<Wanted> wanted(config.devices.size());
  std::ranges::transform(config.devices, wanted.begin(), parse_wanted);
  return PortSearch(api, config).run(std::move(wanted));
}

}  // namespace kvferry::verbs
