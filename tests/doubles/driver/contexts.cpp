#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "double.hpp"

struct CUctx_st {
  std::atomic<bool> retained = false;
};

namespace kvferry::doubles {
namespace {

std::atomic<pid_t> initialised_by = 0;  // As with the driver, a forked child cannot carry on.
std::atomic<long> open_handles = 0;
std::array<CUctx_st, gpu_count> contexts;

// Without a destructor, because static objects still call the driver after a thread's own have gone.
thread_local std::array<CUcontext, 16> context_stack;
thread_local std::size_t depth = 0;

enum class Capture : std::uint8_t { none, active, spoilt };
std::atomic<Capture> capture = Capture::none;  // One at a time, in global mode, and of no work.
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

[[gnu::destructor]] void check_for_leaks() {
  if (initialised_by == getpid() && open_handles != 0) {
    misuse(std::to_string(open_handles) + " handles were never released");
  }
}

CUresult valid(CUdevice device) {
  RETURN_IF_FAILED(initialised());
  return device >= 0 && device < gpu_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

std::atomic<CUresult> fault = CUDA_SUCCESS;

void misuse(std::string_view what) {
  std::fprintf(stderr, "CUDA driver double: %.*s\n", static_cast<int>(what.size()), what.data());
  std::abort();
}

Counted::Counted() { ++open_handles; }
Counted::~Counted() { --open_handles; }

CUresult initialised() { return initialised_by == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED; }

CUresult in_context() {
  RETURN_IF_FAILED(initialised());
  return depth == 0 ? CUDA_ERROR_INVALID_CONTEXT : fault.load();
}

CUresult unsafe_call() {
  RETURN_IF_FAILED(in_context());
  if (capture == Capture::none || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  capture = Capture::spoilt;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

int current_gpu() {
  return depth == 0 ? no_gpu : static_cast<int>(context_stack[depth - 1] - contexts.data());
}

}  // namespace kvferry::doubles

using namespace kvferry::doubles;

CUresult cuInit(unsigned flags) {
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  pid_t nobody = 0;
  initialised_by.compare_exchange_strong(nobody, getpid());
  return initialised();
}

CUresult cuDeviceGetCount(int* count) {
  *count = gpu_count;
  return initialised();
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return valid(ordinal);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, length, "test double");
  return valid(device);
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::memset(uuid->bytes, 0xd0 + device, sizeof uuid->bytes);
  return valid(device);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
      *value = 1;
      break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
      *value = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST;
      break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:  // The first GPU needs the flush.
      *value =
          device == 0 ? CU_GPU_DIRECT_RDMA_WRITES_ORDERING_NONE : CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
      break;
    default:
      misuse("this device attribute is not modelled");
  }
  return valid(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  RETURN_IF_FAILED(valid(device));
  *context = &contexts[device];
  contexts[device].retained = true;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  RETURN_IF_FAILED(valid(device));
  *flags = 0;
  *active = contexts[device].retained ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  RETURN_IF_FAILED(initialised());
  if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
  context_stack.at(depth++) = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  RETURN_IF_FAILED(cuCtxGetCurrent(context));
  if (depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  --depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = depth == 0 ? nullptr : context_stack[depth - 1];
  return initialised();
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return initialised();
}

CUresult cuStreamBeginCapture(CUstream /*stream*/, CUstreamCaptureMode mode) {
  if (mode != CU_STREAM_CAPTURE_MODE_GLOBAL || capture.exchange(Capture::active) != Capture::none) {
    misuse("this capture is not modelled");
  }
  return in_context();
}

CUresult cuStreamEndCapture(CUstream /*stream*/, CUgraph* graph) {
  *graph = nullptr;
  return capture.exchange(Capture::none) == Capture::active ? in_context()
                                                            : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}
