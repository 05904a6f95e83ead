// GPUs and what we own on them. Any thread may call, with any context current or none, and keeps it.
//
// Everything throws Error: `unavailable` without a driver, a GPU or CUDA in the build, else `failed`.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "kvferry/vmm.hpp"

// As cuda.h declares them.
struct CUctx_st;
struct CUevent_st;
struct CUstream_st;

namespace kvferry::cuda {

/// Unlike an ordinal, it means the same in every process.
using Uuid = std::array<std::uint8_t, 16>;

struct Gpu {
  int ordinal = 0;
  Uuid uuid{};
  std::string name{};
  CUctx_st* context = nullptr;  ///< The primary one, which the frameworks use too.
};

/// Loads and initialises the driver, and makes no context. Throws if there are none.
int count_gpus();
/// Loads and initialises the driver. The result and its context last as long as the process.
const Gpu& open_gpu(int ordinal);

/// Also keeps the thread's calls from failing, and from spoiling the graph, while the user captures one.
class CurrentContext {
 public:
  explicit CurrentContext(const Gpu& gpu);
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext();

 private:
  [[maybe_unused]] int earlier_capture_mode_ = 0;
};

inline std::uint64_t address_of(const void* pointer) { return reinterpret_cast<std::uint64_t>(pointer); }
inline std::byte* pointer_to(std::uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

// The driver waits for the whole GPU before it frees either kind, so keep them and use them again.
GpuMemory allocate_device(const Gpu& gpu, std::size_t bytes);
/// Host memory that every GPU reaches at the same address.
GpuMemory allocate_pinned(const Gpu& gpu, std::size_t bytes);
/// Where the GPU sees host memory that someone else pinned.
std::uint64_t mapped_address(const Gpu& gpu, const void* pinned);

class Event;

/// Copies name the same stream.
class Stream {
 public:
  /// A new one, which does not wait for the null stream. Its blocks start ahead of a model's that are
  /// waiting.
  explicit Stream(const Gpu& gpu);
  /// Borrows one of the primary context, and never destroys it.
  Stream(const Gpu& gpu, CUstream_st* borrowed) : gpu_(&gpu), handle_(std::shared_ptr<void>(), borrowed) {}

  /// Each end is device or pinned memory.
  void copy(void* to, const void* from, std::size_t bytes) const;
  /// Later work waits for what the event holds now. The caller does not.
  void wait_for(const Event& event) const;

  [[nodiscard]] const Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] CUstream_st* handle() const { return handle_.get(); }

 private:
  const Gpu* gpu_;
  std::shared_ptr<CUstream_st> handle_;
};

/// Copies name the same event.
class Event {
 public:
  explicit Event(const Gpu& gpu);
  /// Borrows one, and never destroys it.
  Event(const Gpu& gpu, CUevent_st* borrowed) : gpu_(&gpu), handle_(std::shared_ptr<void>(), borrowed) {}

  /// Holds the stream's work so far, in place of what it held.
  void record(const Stream& stream) const;
  /// Does not block. True before the first record(). Throws if the GPU has faulted.
  [[nodiscard]] bool done() const;
  /// As done(), but true if the GPU has faulted, since it then runs nothing more.
  [[nodiscard]] bool over() const;
  /// Spins until done().
  void wait() const;

  [[nodiscard]] const Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] CUevent_st* handle() const { return handle_.get(); }

 private:
  const Gpu* gpu_;
  std::shared_ptr<CUevent_st> handle_;
};

}  // namespace kvferry::cuda
