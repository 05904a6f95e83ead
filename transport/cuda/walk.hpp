// A side that lies on GPUs, or partly on the host, moved in order to or from pinned buffers.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "transport/cuda/station.hpp"
#include "transport/parts.hpp"
#include "transport/registry.hpp"

namespace kvferry::cuda {

/// Use it only while its access is entered. Throws Error.
class Walk {
 public:
  enum class Way : bool { gather, scatter };

  Walk(Access& access, Way way);

  /// Moves the side's next `flat.size()` bytes. Those on a GPU are only launched, and added to `pending`.
  void move(std::span<std::byte> flat, Pending& pending);

  [[nodiscard]] std::uint64_t left() const { return left_; }
  [[nodiscard]] PinnedPool::Lease take_buffer() const { return any_station_->pool.take(any_station_->gpu); }

 private:
  // Consecutive bytes of the current part that lie in one place.
  struct Stretch {
    Station* station;  // Null for the host.
    std::uint64_t end;
  };

  void next_part();
  void move_on_host(std::span<std::byte> flat);
  void start_copies(const Stream& stream, std::span<std::byte> flat);
  void start_kernel(Mover& mover, std::span<std::byte> flat);
  Cursor& cursor_for(std::size_t bytes);

  Access& access_;
  const Way way_;
  Station* any_station_ = nullptr;
  std::uint64_t left_;

  // A long list of spans is uploaded a part at a time, which bounds the tables.
  Parts parts_;
  const Pieces* part_ = nullptr;
  std::span<const std::uint64_t> bases_;
  std::vector<Stretch> stretches_;
  std::size_t stretch_ = 0;
  std::uint64_t position_ = 0;
  bool by_copies_ = false;
  std::vector<std::pair<const Mover*, DeviceSide>> tables_;
  Cursor cursor_;
  std::uint64_t cursor_position_ = 0;
};

}  // namespace kvferry::cuda
