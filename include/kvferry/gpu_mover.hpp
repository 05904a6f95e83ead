// The gather/scatter kernel of transfers, for copies within a process. Threads: one at a time for each mover.
//
// These calls throw Error, with `unavailable` if the driver or the GPU is missing.
#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "kvferry/export.hpp"
#include "kvferry/pieces.hpp"

namespace kvferry {

namespace cuda {
class DeviceSide;
}

/// Pieces whose description lies on the GPU, for the mover that uploaded it.
class GpuPieces {
 private:
  friend class GpuMover;
  explicit GpuPieces(std::shared_ptr<const cuda::DeviceSide> side) : side_(std::move(side)) {}

  std::shared_ptr<const cuda::DeviceSide> side_;
};

/// Copies run in order on a stream of its own, and only wait() and the destructor wait for them. All memory
/// is this GPU's or pinned, and has to stay until then.
class KVFERRY_API GpuMover {
 public:
  explicit GpuMover(int device);
  GpuMover(const GpuMover&) = delete;
  GpuMover& operator=(const GpuMover&) = delete;
  ~GpuMover();

  /// Every field's offsets are into `pool`, whatever its region.
  [[nodiscard]] GpuPieces upload(const Pieces& pieces, std::span<std::byte> pool);

  /// The two ends hold equally many bytes, and do not overlap. Each call is one launch.
  void copy(std::span<std::byte> to, const GpuPieces& from);
  void copy(const GpuPieces& to, std::span<const std::byte> from);
  void copy(const GpuPieces& to, const GpuPieces& from);
  /// By the driver's own copy.
  void copy(std::span<std::byte> to, std::span<const std::byte> from);

  void wait();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace kvferry
