// A strict stand-in for the CUDA driver: two GPUs under CUDA 12.3, with an IMEX channel unless
// KVFERRY_DOUBLE_NO_IMEX is set. What the driver reports as an error, so does this. What it leaves undefined
// ends the process, as does a handle that is still open at exit.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <atomic>
#include <functional>
#include <string_view>

namespace kvferry::doubles {

inline constexpr int driver_version = 12030;
inline constexpr int gpu_count = 2;
inline constexpr int no_gpu = -1;

[[noreturn]] void misuse(std::string_view what);

/// Whatever the caller must give back holds one of these.
class Counted {
 public:
  Counted();
  Counted(const Counted&) : Counted() {}
  Counted& operator=(const Counted&) = default;
  ~Counted();
};

/// Set by a kernel's bad access, and then the answer to nearly everything.
extern std::atomic<CUresult> fault;

[[nodiscard]] CUresult initialised();
/// Also needs a current context, and no fault.
[[nodiscard]] CUresult in_context();
/// The same for a call that a graph capture in global mode forbids. One that is made spoils the capture.
[[nodiscard]] CUresult unsafe_call();
int current_gpu();

/// Runs `work` later, on the stream's thread. The stream must belong to the current context.
CUresult enqueue(CUstream stream, std::function<void()> work);
void wait_for_all_streams();

}  // namespace kvferry::doubles

#define RETURN_IF_FAILED(call) \
  if (const CUresult failure = (call); failure != CUDA_SUCCESS) return failure
