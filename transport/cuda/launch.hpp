// Starts the embedded kernel. Any thread.
#pragma once

#include "transport/cuda/gpu.hpp"
#include "transport/cuda/kernel.hpp"

struct CUfunc_st;

namespace kvferry::cuda {

/// Loads it once for each GPU, for good. That first call may wait for the GPU's other work.
CUfunc_st* load_kernel(const Gpu& gpu);

void launch(CUfunc_st* function, const Stream& stream, kernel::Move move, unsigned blocks);

}  // namespace kvferry::cuda
