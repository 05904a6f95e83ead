// The command builds without CUDA's and NCCL's headers, so these calls go by the libraries' stable C ABIs.
#include "kit/baseline_nccl.hpp"

#include <dlfcn.h>

#include <thread>

namespace kvferry::tools {
namespace {

constexpr const char* driver = "libcuda.so.1";
constexpr const char* nccl = "libnccl.so.2";
constexpr int cuda_not_ready = 600;
constexpr unsigned cuda_stream_non_blocking = 1;
constexpr unsigned cuda_event_without_timing = 2;
constexpr int nccl_uint8 = 1;

template <class... Parameters>
auto function(const char* library, const char* name) {
  void* const handle = dlopen(library, RTLD_NOW);
  void* const address = handle != nullptr ? dlsym(handle, name) : nullptr;
  if (address == nullptr)
    throw Error(Status::unavailable, fmt::format("cannot load {} from {}", name, library));
  return reinterpret_cast<int (*)(Parameters...)>(address);
}

void check(int result, const char* name) {
  if (result != 0)
    throw Error(Status::failed, fmt::format("the baseline's {} failed with code {}", name, result));
}

template <class... Parameters>
void call(const char* library, const char* name, Parameters... arguments) {
  check(function<Parameters...>(library, name)(arguments...), name);
}

template <class... Parameters>
std::shared_ptr<void> make(const char* library, const char* create, const char* destroy,
                           Parameters... arguments) {
  const auto release = function<void*>(library, destroy);
  void* handle = nullptr;
  call(library, create, &handle, arguments...);
  return {handle, release};
}

std::shared_ptr<void> enter_gpu(int gpu) {
  const auto pop = function<void**>(driver, "cuCtxPopCurrent_v2");
  int device = 0;
  void* context = nullptr;
  call(driver, "cuDeviceGet", &device, gpu);
  call(driver, "cuDevicePrimaryCtxRetain", &context, device);
  call(driver, "cuCtxPushCurrent_v2", context);
  return {context, [pop](void* popped) { pop(&popped); }};
}

}  // namespace

PlainNccl::Id PlainNccl::make_id() {
  Id id{};
  call(nccl, "ncclGetUniqueId", &id);
  return id;
}

PlainNccl::PlainNccl(const Id& id, int rank, int gpu)
    : context_(enter_gpu(gpu)),
      stream_(make(driver, "cuStreamCreateWithPriority", "cuStreamDestroy_v2", cuda_stream_non_blocking, 0)),
      finished_(make(driver, "cuEventCreate", "cuEventDestroy_v2", cuda_event_without_timing)),
      communicator_(make(nccl, "ncclCommInitRank", "ncclCommAbort", 2, id, rank)) {}

void PlainNccl::broadcast(std::span<const std::span<std::byte>> regions, const Deadline& deadline) const {
  static const auto add = function<void*, void*, std::size_t, int, int, void*, void*>(nccl, "ncclBroadcast");
  static const auto query = function<void*>(driver, "cuEventQuery");
  call(nccl, "ncclGroupStart");
  for (const std::span<std::byte> region : regions) {
    check(add(region.data(), region.data(), region.size(), nccl_uint8, 0, communicator_.get(), stream_.get()),
          "ncclBroadcast");
  }
  call(nccl, "ncclGroupEnd");
  call(driver, "cuEventRecord", finished_.get(), stream_.get());
  int state = cuda_not_ready;
  while ((state = query(finished_.get())) == cuda_not_ready) {
    deadline.check("waiting for NCCL");
    std::this_thread::yield();
  }
  check(state, "cuEventQuery");
}

}  // namespace kvferry::tools
