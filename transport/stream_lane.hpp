#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "transport/frame_reader.hpp"
#include "transport/frame_writer.hpp"

namespace kvferry {

/// A lane over a pipe. Its two directions have a lock each, so sending never waits for receiving.
class StreamLane final : public Lane {
 public:
  /// Told why the pipe broke, once everything that had arrived has been read.
  using Broken = std::function<void(Outcome)>;

  StreamLane(std::unique_ptr<Pipe> pipe, Reactor& reactor, Registry& registry, LinkId link,
             std::shared_ptr<StreamHost> host, Broken on_broken);

  /// Throws Error.
  void start();
  void send(FrameKind kind, std::span<const std::byte> message);
  void submit(std::shared_ptr<Transfer> transfer) override;
  /// Has the lane look for transfers whose access was revoked.
  void drop_revoked();
  void close() override;
  Step drive(bool arm) override;

  /// Calls `use(Pipe&)` unless the lane is closed. It must not call back into the lane.
  void with_pipe(auto use) {
    const std::lock_guard lock(pipe_mutex_);
    if (pipe_) use(*pipe_);
  }
  /// Gives back the memory that an idle lane does not need.
  void rest();
  /// The same for its incoming direction alone.
  void rest_reader();

 private:
  void flush_or_wake(bool flush);
  Step drive_writer(bool arm);
  Step drive_reader(bool arm);
  Step tear_down();
  void close_pipe();

  Reactor& reactor_;
  std::shared_ptr<StreamHost> host_;
  const Broken on_broken_;

  std::mutex pipe_mutex_;  // Or either TryLock, to use the pipe. All three, to destroy it.
  std::unique_ptr<Pipe> pipe_;

  std::mutex inbox_mutex_;
  wire::Bytes inbox_messages_;
  std::vector<std::shared_ptr<Transfer>> inbox_transfers_;
  std::atomic<bool> inbox_filled_ = false;
  std::atomic<bool> revocations_ = false;
  std::atomic<bool> closing_ = false;

  cuda::Stragglers stragglers_;  // Swept under `reading_`.

  TryLock writing_;
  std::optional<FrameWriter> writer_;
  std::atomic<bool> backlog_ = false;
  std::optional<Outcome> write_failure_;
  std::atomic<bool> write_failed_ = false;

  TryLock reading_;
  std::optional<FrameReader> reader_;
  bool broken_ = false;
};

}  // namespace kvferry
