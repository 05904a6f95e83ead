// Gathers, scatters and copies the sides of batches on a GPU.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "kvferry/pieces.hpp"
#include "transport/cuda/gpu.hpp"
#include "transport/cuda/launch.hpp"
#include "transport/cuda/table.hpp"

namespace kvferry::cuda {

/// Positions in a side's byte order, which is Cursor's. A `begin` that is a multiple of 16 is faster.
struct Range {
  std::uint64_t begin = 0;
  std::uint64_t end = 0;
};

/// A contiguous buffer, by the address at which the GPU sees it. Its first byte is the range's.
struct Flat {
  std::uint64_t address = 0;
  bool on_host = false;  ///< Then a few blocks fill the bus, and the rest of the GPU is left to others.
};

class Mover;

/// One side of a batch, for the Mover that uploaded it. It may go as soon as its last move has been started.
class DeviceSide {
 public:
  DeviceSide() = default;
  [[nodiscard]] std::uint64_t bytes() const { return table_.bytes; }

 private:
  friend class Mover;
  Table table_;
  std::shared_ptr<const void> slot_;
  const Mover* mover_ = nullptr;
};

/// Every call only adds work to the stream: record an Event there to learn when it is done. One thread at a
/// time. Making and destroying one may wait for the whole GPU, so keep it. Throws Error.
class Mover {
 public:
  explicit Mover(Stream stream);
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;
  /// Waits for the stream, whose kernels read our tables.
  ~Mover();

  /// Makes room now for `count` more tables of up to `bytes` each. upload() allocates when it finds none.
  void reserve(std::size_t count, std::size_t bytes);

  /// `pieces` and `bases` are as for Cursor, but may go when this returns. A move touches only the pieces in
  /// its range, and the GPU must be able to reach those: a bad address ends all CUDA work in the process.
  DeviceSide upload(const Pieces& pieces, std::span<const std::uint64_t> bases);

  // One launch each. Where destinations overlap each other or a source, the result is unspecified.
  void gather(const DeviceSide& from, Range range, Flat to);
  void scatter(Flat from, const DeviceSide& to, Range range);
  /// The sides need not have the same shape.
  void copy(const DeviceSide& from, const DeviceSide& to, Range range);

  [[nodiscard]] const Stream& stream() const { return stream_; }

 private:
  // Room for one table. Slots are used again and never freed, since freeing waits for the whole GPU.
  struct Slot {
    GpuMemory pinned;
    GpuMemory device;
    Event uploaded;
  };

  std::shared_ptr<Slot> idle_slot(std::size_t bytes);
  [[nodiscard]] const kernel::Side& checked(const DeviceSide& side, Range range) const;
  void start(const kernel::Move& move, bool on_host);

  Stream stream_;
  CUfunc_st* function_;
  Event drained_;
  std::vector<std::shared_ptr<Slot>> slots_;
};

}  // namespace kvferry::cuda
