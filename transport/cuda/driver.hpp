// The CUDA driver as a table of functions. Only files that are built with the toolkit include this.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <string_view>

#include "kvferry/outcome.hpp"
#include "transport/cuda/gpu.hpp"

// Each function is asked for at the version of the typedef that we call, so newer drivers keep its ABI.
#define KVFERRY_CUDA_FUNCTIONS(X)          \
  X(cuCtxPopCurrent, 4000)                 \
  X(cuCtxPushCurrent, 4000)                \
  X(cuDeviceGet, 2000)                     \
  X(cuDeviceGetCount, 2000)                \
  X(cuDeviceGetName, 2000)                 \
  X(cuDeviceGetPCIBusId, 4010)             \
  X(cuDeviceGetUuid, 11040)                \
  X(cuDeviceGetAttribute, 2000)            \
  X(cuDevicePrimaryCtxRetain, 7000)        \
  X(cuEventCreate, 2000)                   \
  X(cuEventDestroy, 4000)                  \
  X(cuEventQuery, 2000)                    \
  X(cuEventRecord, 2000)                   \
  X(cuEventSynchronize, 2000)              \
  X(cuFlushGPUDirectRDMAWrites, 11030)     \
  X(cuGetErrorName, 6000)                  \
  X(cuGetErrorString, 6000)                \
  X(cuInit, 2000)                          \
  X(cuIpcCloseMemHandle, 4010)             \
  X(cuIpcGetMemHandle, 4010)               \
  X(cuIpcOpenMemHandle, 11000)             \
  X(cuLaunchKernel, 4000)                  \
  X(cuMemAddressFree, 10020)               \
  X(cuMemAddressReserve, 10020)            \
  X(cuMemAlloc, 3020)                      \
  X(cuMemCreate, 10020)                    \
  X(cuMemExportToShareableHandle, 10020)   \
  X(cuMemFree, 3020)                       \
  X(cuMemFreeHost, 2000)                   \
  X(cuMemGetAddressRange, 3020)            \
  X(cuMemGetAllocationGranularity, 10020)  \
  X(cuMemGetHandleForAddressRange, 11070)  \
  X(cuMemHostAlloc, 2020)                  \
  X(cuMemHostGetDevicePointer, 3020)       \
  X(cuMemImportFromShareableHandle, 10020) \
  X(cuMemMap, 10020)                       \
  X(cuMemRelease, 10020)                   \
  X(cuMemRetainAllocationHandle, 11000)    \
  X(cuMemSetAccess, 10020)                 \
  X(cuMemUnmap, 10020)                     \
  X(cuMemcpyAsync, 4000)                   \
  X(cuModuleGetFunction, 2000)             \
  X(cuModuleLoadData, 2000)                \
  X(cuPointerGetAttributes, 7000)          \
  X(cuStreamCreateWithPriority, 5050)      \
  X(cuStreamDestroy, 4000)                 \
  X(cuStreamWaitEvent, 3020)               \
  X(cuThreadExchangeStreamCaptureMode, 10010)

namespace kvferry::cuda {

struct Driver {
#define KVFERRY_MEMBER(name, version) \
  PFN_##name##_v##version name = nullptr;  // NOLINT(bugprone-macro-parentheses)
  KVFERRY_CUDA_FUNCTIONS(KVFERRY_MEMBER)
#undef KVFERRY_MEMBER
};

/// Loads the library, without initialising it. Throws Error, naming what is missing.
const Driver& driver();
/// Null if the driver lacks the function at this version.
void* find_driver_function(const char* name, int version);

/// Such as "out of memory (CUDA_ERROR_OUT_OF_MEMORY)".
std::string error_text(CUresult result);
/// Throws Error with "cannot WHAT: " and the driver's text.
void check(CUresult result, std::string_view what);

/// For destructors, which have nobody to tell of a failure. At exit the driver may have gone before them.
void release_on(const Gpu& gpu, auto release) {
  try {
    const CurrentContext current(gpu);
    release();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace kvferry::cuda
