// NCCL, loaded at run time. One thread at a time for each communicator.
//
// Everything throws Error: `unavailable` without the library or without NCCL in the build, `peer_lost` for a
// network error, else `failed`.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "transport/cuda/gpu.hpp"

struct ncclComm;  // As nccl.h declares it.

namespace kvferry::cuda {

inline constexpr const char* nccl_library = "libnccl.so.2";

/// Loads the library, unless `only_if_loaded`, and gives its version.
int load_nccl(bool only_if_loaded);
/// In hexadecimal. Whoever has it can join. It starts a listener in this process.
std::string make_nccl_id();

struct NcclBroadcast {
  std::uint32_t root = 0;
  const std::byte* from = nullptr;  ///< Only the root's is read.
  std::byte* to = nullptr;
  std::size_t bytes = 0;
};

class Communicator {
 public:
  /// Starts to make one that never blocks. It can be used once it is not busy().
  Communicator(const Gpu& gpu, const std::string& id, std::uint32_t size, std::uint32_t rank);
  /// Checks that it is for that GPU, size and rank.
  Communicator(const Gpu& gpu, ncclComm* borrowed, std::uint32_t size, std::uint32_t rank);
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;
  ~Communicator() { abort(); }

  /// As one group. They are on the stream once the communicator is not busy().
  void broadcast(std::span<const NcclBroadcast> broadcasts, const Stream& stream);
  /// Whether the last call is still under way. Throws if the communicator has failed.
  [[nodiscard]] bool busy() const;

  // These leave a borrowed one alone.

  /// Starts to deliver what the other ranks still need from us. Once it is not busy(), destroy() it.
  void finalize();
  void destroy();
  /// Ends its work on the GPU, and frees it. Does not throw.
  void abort();

 private:
  const Gpu& gpu_;
  ncclComm* handle_ = nullptr;
  bool owned_ = false;
};

}  // namespace kvferry::cuda
