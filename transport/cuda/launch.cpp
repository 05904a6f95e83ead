#include "transport/cuda/launch.hpp"

#include <map>
#include <mutex>

#include "transport/cuda/driver.hpp"

asm(".pushsection .rodata\n"
    ".balign 16\n"
    "kvferry_kernel_fatbin: .incbin \"" KVFERRY_KERNEL_FATBIN
    "\"\n"
    "kvferry_kernel_ptx: .incbin \"" KVFERRY_KERNEL_PTX
    "\"\n"
    ".byte 0\n"
    ".popsection");
extern "C" [[gnu::visibility("hidden")]] const char kvferry_kernel_fatbin[];
extern "C" [[gnu::visibility("hidden")]] const char kvferry_kernel_ptx[];

namespace kvferry::cuda {

CUfunction load_kernel(const Gpu& gpu) {
  static std::mutex mutex;
  static std::map<int, CUfunction> functions;
  const std::lock_guard lock(mutex);
  CUfunction& function = functions[gpu.ordinal];
  if (function != nullptr) return function;

  const CurrentContext current(gpu);
  const auto load = [&](const char* image) {
    CUmodule loaded = nullptr;
    const CUresult result = driver().cuModuleLoadData(&loaded, image);
    return result == CUDA_SUCCESS ? driver().cuModuleGetFunction(&function, loaded, kernel::name) : result;
  };
  // The machine code fits neither other GPUs nor a driver of an older major release than the toolkit.
  if (load(kvferry_kernel_fatbin) != CUDA_SUCCESS) {
    check(load(kvferry_kernel_ptx), "load the copy kernel on " + gpu.name);
  }
  return function;
}

void launch(CUfunction function, const Stream& stream, kernel::Move move, unsigned blocks) {
  const CurrentContext current(stream.gpu());
  void* argument = &move;
  check(driver().cuLaunchKernel(function, blocks, 1, 1, kernel::block_threads, 1, 1, 0, stream.handle(),
                                &argument, nullptr),
        "launch the copy kernel");
}

}  // namespace kvferry::cuda
