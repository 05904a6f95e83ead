#include "transport/cuda/gpu.hpp"

#include <fmt/core.h>

#include <bit>
#include <map>
#include <mutex>

#include "kvferry/outcome.hpp"
#include "transport/cuda/driver.hpp"
#include "transport/cuda/presence.hpp"

namespace kvferry::cuda {
namespace {

Gpu retain(int ordinal) {
  const int count = count_gpus();
  if (ordinal < 0 || ordinal >= count) {
    throw Error(Status::unavailable, fmt::format("there is no GPU {}: this process sees {}", ordinal, count));
  }
  CUdevice device = 0;
  CUuuid uuid{};
  std::array<char, 256> name{};
  CUcontext context = nullptr;
  check(driver().cuDeviceGet(&device, ordinal), "find the GPU");
  check(driver().cuDeviceGetUuid(&uuid, device), "read the GPU's UUID");
  check(driver().cuDeviceGetName(name.data(), name.size() - 1, device), "read the GPU's name");
  check(driver().cuDevicePrimaryCtxRetain(&context, device), "open the GPU");
  return {ordinal, std::bit_cast<Uuid>(uuid), name.data(), context};
}

int exchange_capture_mode(int wanted) {
  auto mode = static_cast<CUstreamCaptureMode>(wanted);
  driver().cuThreadExchangeStreamCaptureMode(&mode);
  return mode;
}

}  // namespace

int count_gpus() {
  if (const CUresult result = driver().cuInit(0); result != CUDA_SUCCESS) {
    throw Error(Status::unavailable,
                fmt::format("cannot initialise {}: {}", driver_library, error_text(result)));
  }
  int count = 0;
  check(driver().cuDeviceGetCount(&count), "count the GPUs");
  if (count == 0) throw Error(Status::unavailable, "this process sees no GPU");
  return count;
}

const Gpu& open_gpu(int ordinal) {
  static std::mutex mutex;
  static auto& gpus = *new std::map<int, Gpu>;  // Static objects may hold GPU memory.
  const std::lock_guard lock(mutex);
  const auto found = gpus.find(ordinal);
  return found != gpus.end() ? found->second : gpus.emplace(ordinal, retain(ordinal)).first->second;
}

CurrentContext::CurrentContext(const Gpu& gpu) {
  check(driver().cuCtxPushCurrent(gpu.context), "enter the GPU's context");
  earlier_capture_mode_ = exchange_capture_mode(CU_STREAM_CAPTURE_MODE_RELAXED);
}

CurrentContext::~CurrentContext() {
  exchange_capture_mode(earlier_capture_mode_);
  CUcontext popped = nullptr;
  driver().cuCtxPopCurrent(&popped);
}

GpuMemory allocate_device(const Gpu& gpu, std::size_t bytes) {
  const CurrentContext current(gpu);
  CUdeviceptr address = 0;
  check(driver().cuMemAlloc(&address, bytes), fmt::format("allocate {} bytes of GPU memory", bytes));
  const auto release = [&gpu, address](void*) { release_on(gpu, [=] { driver().cuMemFree(address); }); };
  return {{pointer_to(address), bytes}, {pointer_to(address), release}};
}

GpuMemory allocate_pinned(const Gpu& gpu, std::size_t bytes) {
  const CurrentContext current(gpu);
  void* data = nullptr;
  check(driver().cuMemHostAlloc(&data, bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
        fmt::format("allocate {} bytes of pinned memory", bytes));
  const auto release = [&gpu](void* owned) { release_on(gpu, [=] { driver().cuMemFreeHost(owned); }); };
  return {{static_cast<std::byte*>(data), bytes}, {data, release}};
}

std::uint64_t mapped_address(const Gpu& gpu, const void* pinned) {
  const CurrentContext current(gpu);
  CUdeviceptr address = 0;
  check(driver().cuMemHostGetDevicePointer(&address, const_cast<void*>(pinned), 0), "map pinned memory");
  return address;
}

Stream::Stream(const Gpu& gpu) : gpu_(&gpu) {
  const CurrentContext current(gpu);
  CUstream stream = nullptr;
  constexpr int most_urgent = -100;  // The driver clamps it to the GPU's range.
  check(driver().cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, most_urgent),
        "make a CUDA stream");
  handle_.reset(stream,
                [&gpu](CUstream owned) { release_on(gpu, [=] { driver().cuStreamDestroy(owned); }); });
}

void Stream::copy(void* to, const void* from, std::size_t bytes) const {
  const CurrentContext current(*gpu_);
  check(driver().cuMemcpyAsync(address_of(to), address_of(from), bytes, handle()), "start a GPU copy");
}

void Stream::wait_for(const Event& event) const {
  const CurrentContext current(*gpu_);
  check(driver().cuStreamWaitEvent(handle(), event.handle(), 0), "order a stream after an event");
}

Event::Event(const Gpu& gpu) : gpu_(&gpu) {
  const CurrentContext current(gpu);
  CUevent event = nullptr;
  check(driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make a CUDA event");
  handle_.reset(event, [&gpu](CUevent owned) { release_on(gpu, [=] { driver().cuEventDestroy(owned); }); });
}

void Event::record(const Stream& stream) const {
  const CurrentContext current(*gpu_);
  check(driver().cuEventRecord(handle(), stream.handle()), "record a CUDA event");
}

bool Event::done() const {
  const CurrentContext current(*gpu_);
  const CUresult result = driver().cuEventQuery(handle());
  if (result == CUDA_ERROR_NOT_READY) return false;
  check(result, "finish work on the GPU");
  return true;
}

// An error of stream capture says nothing about the work. Any other is a kernel's fault or a context that has
// gone.
bool Event::over() const {
  CUresult result = CUDA_ERROR_DEINITIALIZED;
  release_on(*gpu_, [&] { result = driver().cuEventQuery(handle()); });
  return result != CUDA_ERROR_NOT_READY &&
         (result < CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED || result > CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
}

void Event::wait() const {
  const CurrentContext current(*gpu_);
  check(driver().cuEventSynchronize(handle()), "finish work on the GPU");
}

}  // namespace kvferry::cuda
