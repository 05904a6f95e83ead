#include "kernel.hpp"

namespace kvferry::cuda::kernel {

struct GlobalMemory {
  template <class T>
  __device__ static T* at(std::uint64_t address) {
    return static_cast<T*>(__cvta_global_to_generic(address));
  }
  template <class T>
  __device__ T load(std::uint64_t address) const {
    return *at<T>(address);
  }
  template <class T>
  __device__ void store(std::uint64_t address, T value) const {
    *at<T>(address) = value;
  }
};

extern "C" __global__ void __launch_bounds__(block_threads, 4)
    kvferry_move(const __grid_constant__ Move move) {
  run_thread(GlobalMemory{}, move, std::uint64_t{blockIdx.x} * block_threads + threadIdx.x,
             std::uint64_t{gridDim.x} * block_threads);
}

}  // namespace kvferry::cuda::kernel
