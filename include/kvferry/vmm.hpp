// Sharing GPU memory between processes. Threads: any thread, with or without a CUDA context; const members
// from several at once.
//
// Devices are CUDA ordinals. These calls throw Error, with `unavailable` if the driver or the GPU is missing.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "kvferry/export.hpp"

namespace kvferry {

namespace cuda {
class Export;
}

/// How another process is let in. The numbers cross the wire.
enum class HandleKind : std::uint8_t {
  fabric,            ///< VMM memory, within an NVLink domain. Both processes need an IMEX channel.
  posix_descriptor,  ///< VMM memory, within a host. A descriptor for each chunk crosses a Unix socket.
  legacy_ipc,        ///< Memory from cudaMalloc, within a host. It must outlive every import of it.
};

/// One contiguous span of GPU memory. The last copy to go unmaps it, so GPU work on it must have ended.
class GpuMemory {
 public:
  GpuMemory() = default;
  GpuMemory(std::span<std::byte> bytes, std::shared_ptr<void> owner)
      : bytes_(bytes), owner_(std::move(owner)) {}

  [[nodiscard]] std::byte* data() const { return bytes().data(); }
  [[nodiscard]] std::size_t size() const { return bytes().size(); }
  [[nodiscard]] std::span<std::byte> bytes() const { return owner_ ? bytes_ : std::span<std::byte>(); }

  void reset() { owner_.reset(); }

 private:
  std::span<std::byte> bytes_;
  std::shared_ptr<void> owner_;
};

/// VMM memory that exports as `posix_descriptor`, and as `fabric` too where this process may use that. It is
/// one chunk, or chunks of `chunk_bytes` rounded up to the device's granularity.
KVFERRY_API GpuMemory allocate_gpu_memory(int device, std::size_t bytes, std::size_t chunk_bytes = 0);

/// The ways in which this range of GPU memory can be exported, the furthest-reaching first.
KVFERRY_API std::vector<HandleKind> handle_kinds(std::span<const std::byte> bytes);

/// Offers any range of GPU memory, however many chunks it spans, to any number of processes. They gain access
/// to the whole of each chunk or cudaMalloc block that it touches, and that cannot be taken back.
class KVFERRY_API GpuExport {
 public:
  /// The range must stay mapped until it has been imported.
  GpuExport(std::span<const std::byte> bytes, HandleKind kind);

  /// What import_gpu_memory() takes. Send it by any means, and only to those who may have the memory.
  [[nodiscard]] std::vector<std::byte> description() const;
  /// Sends the descriptors, if the kind has any, to a process that is calling import_gpu_memory() at the
  /// other end of a Unix socket. Only one is open at a time. After an error, close the socket.
  void send_descriptors(int socket, std::chrono::milliseconds timeout = std::chrono::seconds(30)) const;
  /// Whether part of the range was freed or remapped since, so that importers no longer see what we do.
  [[nodiscard]] bool stale() const;

 private:
  std::shared_ptr<const cuda::Export> export_;
};

/// Maps another process's range for `device` to read and write. Only `posix_descriptor` uses the socket. A
/// failure leaves nothing mapped or open.
KVFERRY_API GpuMemory import_gpu_memory(int device, std::span<const std::byte> description, int socket = -1,
                                        std::chrono::milliseconds timeout = std::chrono::seconds(30));

}  // namespace kvferry
