#include <algorithm>
#include <array>

#include "double.hpp"

// After cuda.h, which double.hpp makes visible.
#include <cudaTypedefs.h>

namespace {

struct Function {
  std::string_view name;
  int version;
  void* address;
};

struct ErrorText {
  CUresult result;
  const char* name;
  const char* meaning;
};

#define ERROR_TEXT(result, meaning) \
  ErrorText { result, #result, meaning }
constexpr std::array error_texts{
    ERROR_TEXT(CUDA_ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR_TEXT(CUDA_ERROR_INVALID_CONTEXT, "invalid device context"),
    ERROR_TEXT(CUDA_ERROR_INVALID_HANDLE, "invalid resource handle"),
    ERROR_TEXT(CUDA_ERROR_INVALID_VALUE, "invalid argument"),
    ERROR_TEXT(CUDA_ERROR_NOT_INITIALIZED, "initialization error"),
    ERROR_TEXT(CUDA_ERROR_NOT_PERMITTED, "operation not permitted"),
    ERROR_TEXT(CUDA_ERROR_NOT_SUPPORTED, "operation not supported"),
    ERROR_TEXT(CUDA_ERROR_OUT_OF_MEMORY, "out of memory"),
};

CUresult describe(CUresult result, const char* ErrorText::* member, const char** text) {
  const auto* const found = std::ranges::find(error_texts, result, &ErrorText::result);
  *text = found != error_texts.end() ? found->*member : nullptr;
  return *text != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

CUresult cuGetErrorName(CUresult result, const char** text) {
  return describe(result, &ErrorText::name, text);
}
CUresult cuGetErrorString(CUresult result, const char** text) {
  return describe(result, &ErrorText::meaning, text);
}

// A function is found only at the version that brought the ABI defined here. Nothing that synchronises a
// whole context is offered.
CUresult cuGetProcAddress(const char* name, void** address, int version, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* /*status*/) {
#define AT(function, since) \
  Function { #function, since, reinterpret_cast<void*>(PFN_##function##_v##since{function}) }
  static const std::array functions{
      AT(cuCtxGetCurrent, 4000),
      AT(cuCtxPopCurrent, 4000),
      AT(cuCtxPushCurrent, 4000),
      AT(cuDeviceGet, 2000),
      AT(cuDeviceGetAttribute, 2000),
      AT(cuDeviceGetCount, 2000),
      AT(cuDeviceGetName, 2000),
      AT(cuDeviceGetPCIBusId, 4010),
      AT(cuDeviceGetUuid, 11040),
      AT(cuDevicePrimaryCtxGetState, 7000),
      AT(cuDevicePrimaryCtxRetain, 7000),
      AT(cuEventCreate, 2000),
      AT(cuEventDestroy, 4000),
      AT(cuEventQuery, 2000),
      AT(cuEventRecord, 2000),
      AT(cuEventSynchronize, 2000),
      AT(cuFlushGPUDirectRDMAWrites, 11030),
      AT(cuGetErrorName, 6000),
      AT(cuGetErrorString, 6000),
      AT(cuInit, 2000),
      AT(cuIpcCloseMemHandle, 4010),
      AT(cuIpcGetMemHandle, 4010),
      AT(cuIpcOpenMemHandle, 11000),
      AT(cuLaunchHostFunc, 10000),
      AT(cuLaunchKernel, 4000),
      AT(cuMemAddressFree, 10020),
      AT(cuMemAddressReserve, 10020),
      AT(cuMemAlloc, 3020),
      AT(cuMemAllocManaged, 6000),
      AT(cuMemCreate, 10020),
      AT(cuMemExportToShareableHandle, 10020),
      AT(cuMemFree, 3020),
      AT(cuMemFreeHost, 2000),
      AT(cuMemGetAddressRange, 3020),
      AT(cuMemGetAllocationGranularity, 10020),
      AT(cuMemGetHandleForAddressRange, 11070),
      AT(cuMemHostAlloc, 2020),
      AT(cuMemHostGetDevicePointer, 3020),
      AT(cuMemImportFromShareableHandle, 10020),
      AT(cuMemMap, 10020),
      AT(cuMemRelease, 10020),
      AT(cuMemRetainAllocationHandle, 11000),
      AT(cuMemSetAccess, 10020),
      AT(cuMemUnmap, 10020),
      AT(cuMemcpyAsync, 4000),
      AT(cuModuleGetFunction, 2000),
      AT(cuModuleLoadData, 2000),
      AT(cuPointerGetAttributes, 7000),
      AT(cuStreamBeginCapture, 10010),
      AT(cuStreamCreateWithPriority, 5050),
      AT(cuStreamDestroy, 4000),
      AT(cuStreamEndCapture, 10000),
      AT(cuStreamWaitEvent, 3020),
      AT(cuThreadExchangeStreamCaptureMode, 10010),
  };
  if (version > kvferry::doubles::driver_version) return CUDA_ERROR_INVALID_VALUE;
  const auto* const found = std::ranges::find(functions, name, &Function::name);
  *address = found != functions.end() && found->version == version ? found->address : nullptr;
  return CUDA_SUCCESS;
}
