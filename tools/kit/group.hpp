// How the demos and the benchmark form a fan-out group.
#pragma once

#include <string>

#include "kit/deadline.hpp"
#include "kit/memory.hpp"
#include "kvferry/fanout.hpp"

namespace kvferry::tools {

/// Where the pools lie, and what fans them out.
struct Placement {
  Device device = Device::cpu;
  bool nccl = false;

  /// Throws Error for NCCL without GPUs.
  void check() const;
  [[nodiscard]] std::string back_end() const { return nccl ? "nccl" : "links"; }
};

/// --device and --nccl.
Flags placement_flags(Placement& placement);

struct Seat {
  std::string bootstrap;
  std::string group;
  std::uint32_t size = 1;
  std::uint32_t rank = 0;
  bool on_one_host = true;
};

/// It may set NCCL's environment variables, so call it before anything else uses NCCL.
GroupConfig group_config(const Placement& placement, const Seat& seat, const Home& home,
                         const Deadline& deadline);

}  // namespace kvferry::tools
