#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "transport/cuda/staged.hpp"
#include "transport/cuda/stragglers.hpp"
#include "transport/frames.hpp"
#include "transport/parts.hpp"
#include "transport/pipe.hpp"

namespace kvferry {

/// Turns messages and transfers into frames on a pipe. One thread at a time.
class FrameWriter {
 public:
  FrameWriter(Pipe& pipe, StreamHost& host, cuda::Stragglers& stragglers)
      : pipe_(pipe), host_(host), stragglers_(stragglers) {}

  /// Empties both. `messages` holds whole frames.
  void take(wire::Bytes& messages, std::vector<std::shared_ptr<Transfer>>& transfers);
  /// Lets go of transfers that were stopped, even while the pipe is full.
  void drop_revoked();
  /// Writes a slice. True if anything moved. Throws Error.
  bool pump();

  [[nodiscard]] bool empty() const {
    return head_.empty() && messages_.empty() && !current_ && waiting_.empty();
  }
  /// It stopped for the GPU, which raises no event.
  [[nodiscard]] bool awaits_gpu() const { return awaits_gpu_; }
  void trim_buffers();

 private:
  void prepare();
  void begin(std::shared_ptr<Transfer> transfer);
  void describe_part();
  std::size_t write();
  std::size_t stage(std::unique_lock<std::mutex>& entered);
  void abort_current(Outcome cause = Access::revoked_outcome());

  Pipe& pipe_;
  StreamHost& host_;
  cuda::Stragglers& stragglers_;
  wire::Bytes messages_;
  std::deque<std::shared_ptr<Transfer>> waiting_;

  wire::Bytes head_;  // Goes out before any more payload.
  std::size_t head_sent_ = 0;
  std::shared_ptr<Transfer> current_;
  Cursor payload_;
  std::unique_ptr<cuda::Gatherer> gatherer_;  // In its place, for GPU memory.
  bool awaits_gpu_ = false;
  bool lent_ = false;
  Parts destination_parts_;
  Parts source_parts_;
  std::uint64_t undescribed_ = 0;  // Bytes of the current transfer.
  std::uint64_t unframed_ = 0;     // Bytes of the current part that no frame has promised yet.
  std::size_t frame_left_ = 0;
};

}  // namespace kvferry
