// The ways to carry out a plan.
#pragma once

#include <memory>

#include "control/fanout_plan.hpp"
#include "engine/fanout/mesh.hpp"

namespace kvferry {

/// Any thread may call anything.
class GroupCompletion::State {
 public:
  State() = default;
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  virtual ~State() = default;

  virtual std::optional<Outcome> poll() = 0;
  /// False at the deadline.
  virtual bool wait_until(Clock::time_point deadline) = 0;
  virtual bool memory_held() { return !poll(); }
};

namespace fanout {

using Running = std::shared_ptr<GroupCompletion::State>;

class BackEnd {
 public:
  BackEnd() = default;
  BackEnd(const BackEnd&) = delete;
  BackEnd& operator=(const BackEnd&) = delete;
  /// Every fan-out has its outcome by then.
  virtual ~BackEnd() = default;

  /// Throws Error only before it has spoken in round 0 of `call`.
  virtual Running start(std::uint64_t call, Plan plan) = 0;
};

// These join the mesh, and throw Error.
std::unique_ptr<BackEnd> open_host_back_end(const std::shared_ptr<Mesh>& mesh);
std::unique_ptr<BackEnd> open_nccl_back_end(const std::shared_ptr<Mesh>& mesh, const NcclConfig& config);

}  // namespace fanout
}  // namespace kvferry
