#pragma once

#include <functional>
#include <list>
#include <mutex>

#include "support/descriptor.hpp"
#include "transport/cuda/gpu.hpp"
#include "transport/reactor.hpp"

namespace kvferry::cuda {

/// Polls CUDA events from the reactor, on a timer that runs only while there are some. A host callback would
/// hold up the stream that it is in. Any thread may call.
class EventWatch final : public Task {
 public:
  /// `then` runs with no mutex held, and never if the GPU faults or the reactor stops first. Throws Error.
  void watch(Reactor& reactor, Event event, std::function<void()> then);
  Step drive(bool arm) override;

 private:
  struct Watched {
    Event event;
    std::function<void()> then;
  };

  void run_timer(bool on) const;

  std::mutex mutex_;
  Descriptor timer_;
  std::list<Watched> watched_;
};

}  // namespace kvferry::cuda
