// Runs our kernel's own per-thread code, with every access checked as a GPU would check it.
#include "transport/cuda/kernel.hpp"

#include <array>
#include <cinttypes>
#include <cstdio>
#include <cstring>

#include "memory.hpp"

using namespace kvferry::doubles;
namespace kernel = kvferry::cuda::kernel;

struct CUfunc_st {};
struct CUmod_st {
  CUfunc_st function;
};

namespace {

std::array<CUmod_st, gpu_count> modules;

struct BadAccess {
  std::uint64_t address;
};

struct CheckedMemory {
  template <class T>
  [[nodiscard]] std::byte* at(std::uint64_t address, unsigned Mapping::* rights) const {
    const Mapping* const mapping = space.find(address);
    if (mapping == nullptr || (mapping->*rights >> gpu & 1U) == 0 || address % alignof(T) != 0 ||
        address - mapping->address + sizeof(T) > mapping->size()) {
      throw BadAccess{address};
    }
    return mapping->allocation->bytes() + (address - mapping->address);
  }
  template <class T>
  [[nodiscard]] T load(std::uint64_t address) const {
    T value;
    std::memcpy(&value, at<T>(address, &Mapping::readers), sizeof value);
    return value;
  }
  template <class T>
  void store(std::uint64_t address, T value) const {
    std::memcpy(at<T>(address, &Mapping::writers), &value, sizeof value);
  }

  int gpu;
};

void run(const kernel::Move& move, int gpu, std::uint64_t threads) {
  const std::lock_guard lock(space.mutex);
  try {
    // Backwards, since nothing may rest on the order.
    for (std::uint64_t thread = threads; thread-- > 0 && fault == CUDA_SUCCESS;) {
      kernel::run_thread(CheckedMemory{gpu}, move, thread, threads);
    }
  } catch (const BadAccess& access) {
    std::fprintf(stderr, "CUDA driver double: a kernel on GPU %d may not access %#" PRIx64 "\n", gpu,
                 access.address);
    fault = CUDA_ERROR_ILLEGAL_ADDRESS;
  }
}

}  // namespace

CUresult cuModuleLoadData(CUmodule* loaded, const void* image) {
  RETURN_IF_FAILED(in_context());
  const std::string_view text = static_cast<const char*>(image);
  if (text.starts_with(
          "\x50\xed\x55\xba")) {  // A fatbin, whose machine code needs the toolkit's major release.
    if (CUDA_VERSION / 1000 > driver_version / 1000) return CUDA_ERROR_INVALID_IMAGE;
  } else if (const std::size_t version = text.find("\n.version "); version == std::string_view::npos) {
    return CUDA_ERROR_INVALID_IMAGE;
  } else if (text.substr(version + std::strlen("\n.version "), 3) > "8.3") {
    return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  }
  *loaded = &modules[current_gpu()];
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule loaded, const char* name) {
  *function = &loaded->function;
  return std::string_view(name) == kernel::name ? in_context() : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned /*shared_bytes*/,
                        CUstream stream, void** arguments, void** /*extra*/) {
  RETURN_IF_FAILED(in_context());
  const int gpu = current_gpu();
  if (function != &modules[gpu].function) return CUDA_ERROR_INVALID_HANDLE;
  if (grid_x == 0 || grid_x > INT32_MAX || block_x != kernel::block_threads ||
      grid_y * grid_z * block_y * block_z != 1) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return enqueue(stream, [=, move = *static_cast<const kernel::Move*>(arguments[0])] {
    run(move, gpu, std::uint64_t{grid_x} * block_x);
  });
}
