// NCCL as one would use it without packing: one ncclBroadcast for each region, all in one group.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "kit/deadline.hpp"

namespace kvferry::tools {

/// Of two ranks, with a communicator and a stream of its own. For the thread that made it. Throws Error.
class PlainNccl {
 public:
  using Id = std::array<std::uint64_t, 16>;

  static Id make_id();
  /// Returns once the other rank has come.
  PlainNccl(const Id& id, int rank, int gpu);

  /// From rank 0. Returns once this rank's GPU has finished.
  void broadcast(std::span<const std::span<std::byte>> regions, const Deadline& deadline) const;

 private:
  // Released in reverse, so the context is current for the others.
  std::shared_ptr<void> context_;
  std::shared_ptr<void> stream_;
  std::shared_ptr<void> finished_;
  std::shared_ptr<void> communicator_;
};

}  // namespace kvferry::tools
