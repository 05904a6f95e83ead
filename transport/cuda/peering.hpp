// What the two ends of a link need in order to copy from GPU to GPU.
//
// The writer offers a region once, for one of the target's GPUs. The target maps it and says so. From then
// on, transfers from it are loans, which the target pulls with one kernel.
#pragma once

#include <functional>
#include <string>

#include "support/descriptor.hpp"
#include "transport/cuda/chores.hpp"
#include "transport/cuda/messages.hpp"
#include "transport/cuda/station.hpp"

namespace kvferry::cuda {

/// Any thread may call its functions, with no mutex held, also after the link has gone.
struct Peering {
  Stations& stations;
  Chores& chores;
  std::string peer;
  bool same_host = false;
  std::function<void(const link_messages::GpuMessage&)> tell;
  /// Only on one host. They arrive in order, and ahead of any message that is told later. A failure closes
  /// the link.
  std::function<void(const Descriptor&)> pass;
  std::function<Descriptor()> take_passed;
};

}  // namespace kvferry::cuda
