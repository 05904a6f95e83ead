#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <thread>

#include "double.hpp"

using namespace kvferry::doubles;

struct CUstream_st : Counted {
  int gpu = current_gpu();
  std::deque<std::function<void()>> work;  // The first stays while it runs.
  bool closing = false;
  std::thread thread;
};

struct CUevent_st : Counted {
  int gpu = current_gpu();
  std::shared_ptr<bool> reached = std::make_shared<bool>(true);  // A new one for each record.
};

namespace {

struct Schedule {
  std::mutex mutex;
  std::condition_variable changed;
  std::map<CUstream, std::unique_ptr<CUstream_st>> streams;
  std::map<CUevent, std::unique_ptr<CUevent_st>> events;
};

Schedule& schedule = *new Schedule;

template <class Handle>
Handle& live(const std::map<Handle*, std::unique_ptr<Handle>>& handles, Handle* handle) {
  if (!handles.contains(handle)) misuse("the null stream, or a stream or event that was destroyed");
  return *handle;
}

void serve(CUstream_st& stream) {
  std::unique_lock lock(schedule.mutex);
  while (true) {
    schedule.changed.wait(lock, [&] { return stream.closing || !stream.work.empty(); });
    if (stream.work.empty()) return;
    lock.unlock();
    std::this_thread::sleep_for(
        std::chrono::milliseconds(1));  // So that a caller who does not wait is early.
    lock.lock();
    for (; !stream.work.empty(); stream.work.pop_front()) {
      const std::function<void()> work = std::move(stream.work.front());
      lock.unlock();
      work();
      lock.lock();
    }
    schedule.changed.notify_all();
  }
}

std::shared_ptr<bool> mark_of(CUevent event) {
  const std::lock_guard lock(schedule.mutex);
  return live(schedule.events, event).reached;
}

void wait_until_reached(const bool& reached) {
  std::unique_lock lock(schedule.mutex);
  schedule.changed.wait(lock, [&] { return reached; });
}

}  // namespace

CUresult kvferry::doubles::enqueue(CUstream stream, std::function<void()> work) {
  RETURN_IF_FAILED(in_context());
  const std::lock_guard lock(schedule.mutex);
  if (live(schedule.streams, stream).gpu != current_gpu()) return CUDA_ERROR_INVALID_HANDLE;
  stream->work.push_back(std::move(work));
  schedule.changed.notify_all();
  return CUDA_SUCCESS;
}

void kvferry::doubles::wait_for_all_streams() {
  std::unique_lock lock(schedule.mutex);
  schedule.changed.wait(lock, [] {
    return std::ranges::all_of(schedule.streams,
                               [](const auto& entry) { return entry.second->work.empty(); });
  });
}

extern "C" [[gnu::visibility("default")]] long kvferry_double_queued(CUstream stream) {
  const std::lock_guard lock(schedule.mutex);
  return std::ssize(live(schedule.streams, stream).work);
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int /*priority*/) {
  RETURN_IF_FAILED(in_context());
  if (flags != CU_STREAM_NON_BLOCKING) misuse("a stream that waits for the null stream");
  auto made = std::make_unique<CUstream_st>();
  made->thread = std::thread(serve, std::ref(*made));
  *stream = made.get();
  const std::lock_guard lock(schedule.mutex);
  schedule.streams.emplace(*stream, std::move(made));
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  RETURN_IF_FAILED(initialised());
  std::unique_lock lock(schedule.mutex);
  live(schedule.streams, stream).closing = true;
  schedule.changed.notify_all();
  lock.unlock();
  stream->thread.join();
  lock.lock();
  schedule.streams.erase(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return enqueue(stream, [reached = mark_of(event)] { wait_until_reached(*reached); });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return enqueue(stream, [=] {
    if (fault == CUDA_SUCCESS) function(argument);
  });
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  RETURN_IF_FAILED(in_context());
  auto made = std::make_unique<CUevent_st>();
  *event = made.get();
  const std::lock_guard lock(schedule.mutex);
  schedule.events.emplace(*event, std::move(made));
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  RETURN_IF_FAILED(initialised());
  const std::lock_guard lock(schedule.mutex);
  schedule.events.erase(&live(schedule.events, event));
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  RETURN_IF_FAILED(in_context());
  const auto reached = std::make_shared<bool>(false);
  {
    const std::lock_guard lock(schedule.mutex);
    if (live(schedule.events, event).gpu != live(schedule.streams, stream).gpu)
      return CUDA_ERROR_INVALID_HANDLE;
    event->reached = reached;
  }
  return enqueue(stream, [reached] {
    const std::lock_guard lock(schedule.mutex);
    *reached = true;
    schedule.changed.notify_all();
  });
}

CUresult cuEventQuery(CUevent event) {
  const std::lock_guard lock(schedule.mutex);
  RETURN_IF_FAILED(unsafe_call());
  return *live(schedule.events, event).reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  RETURN_IF_FAILED(unsafe_call());
  wait_until_reached(*mark_of(event));
  return fault;
}
