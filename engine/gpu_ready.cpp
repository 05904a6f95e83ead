#include "engine/core.hpp"
#include "kvferry/gpu.hpp"

namespace kvferry {
namespace {

Ready ready_after(Engine& engine, cuda::Event event, std::shared_ptr<void> owner) {
  Ready ready;
  Hub& hub = engine.core()->hub();
  hub.event_watch().watch(hub.reactor(), std::move(event),
                          [ready, owner = std::move(owner)] { ready.set(); });
  return ready;
}

}  // namespace

Ready ready_after_event(Engine& engine, int device, CUevent_st* event, std::shared_ptr<void> owner) {
  if (event == nullptr)
    throw Error(Status::invalid_argument, "the CUDA event is null: it was never recorded");
  return ready_after(engine, cuda::Event(cuda::open_gpu(device), event), std::move(owner));
}

Ready ready_after_stream(Engine& engine, int device, CUstream_st* stream) {
  const cuda::Gpu& gpu = cuda::open_gpu(device);
  cuda::Event event(gpu);
  event.record(cuda::Stream(gpu, stream));
  return ready_after(engine, std::move(event), nullptr);
}

}  // namespace kvferry
