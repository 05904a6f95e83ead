#include "kit/group.hpp"

#include <cstdlib>

#include "kvferry/gpu.hpp"

namespace kvferry::tools {

void Placement::check() const {
  if (nccl && device != Device::cuda) throw bad_input("--nccl needs --device cuda");
}

Flags placement_flags(Placement& placement) {
  return {device_flag(placement.device),
          {"--nccl", "", "Fan out by NCCL instead of the engine's links", into(placement.nccl)}};
}

GroupConfig group_config(const Placement& placement, const Seat& seat, const Home& home,
                         const Deadline& deadline) {
  GroupConfig config{seat.bootstrap, seat.group, seat.size, seat.rank};
  config.forming_timeout = config.timeout = deadline.remaining();
  if (!placement.nccl) return config;
  config.nccl = {.device = home.gpu.value()};
  setenv("NCCL_DEBUG_FILE", "/dev/stderr", 0);  // Stdout is the report, or the line to the parent.
  if (seat.on_one_host && std::cmp_greater(seat.size, gpu_count())) {
    // NCCL lets ranks share a GPU only if it takes them for different hosts.
    setenv("NCCL_HOSTID", fmt::format("kvferry-rank-{}", seat.rank).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
  }
  return config;
}

}  // namespace kvferry::tools
