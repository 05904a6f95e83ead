#include "kvferry/vmm.hpp"

#include <fmt/core.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <thread>

#include "kvferry/detail/wire.hpp"
#include "support/interrupt.hpp"
#include "support/passing.hpp"
#include "transport/cuda/sharing.hpp"
#include "transport/event.hpp"

namespace kvferry {
namespace {

using std::chrono::milliseconds;

// Returns when `events` may have come. The caller tries again.
void await(int socket, short events, Clock::time_point deadline) {
  const auto left = std::chrono::ceil<milliseconds>(deadline - Clock::now());
  if (left <= milliseconds::zero()) {
    throw Error(Status::timed_out, "the peer did not pass or take the descriptors of GPU memory in time");
  }
  if (Interruptible::interrupted()) throw Error(interrupted_outcome());
  pollfd watched{socket, events, 0};
  poll(&watched, 1, static_cast<int>(std::min(left, Interruptible::period).count()));
}

void send_descriptor(int socket, std::size_t block, const Descriptor& descriptor,
                     Clock::time_point deadline) {
  while (!send_parcel(socket, block, descriptor.get())) {
    if (errno == EPIPE || errno == ECONNRESET)
      throw Error(Status::peer_lost, "the peer closed the connection");
    if (errno == ETOOMANYREFS) {
      std::this_thread::sleep_for(milliseconds(1));  // No event says that the user's others were received.
    } else if (errno != EAGAIN) {
      throw_errno("send a descriptor of GPU memory");
    }
    await(socket, POLLOUT, deadline);
  }
}

Descriptor receive_descriptor(int socket, std::size_t block, Clock::time_point deadline) {
  for (;; await(socket, POLLIN, deadline)) {
    std::optional<Parcel> parcel = receive_parcel(socket);
    if (!parcel) continue;
    if (parcel->label != block) {
      throw Error(Status::mismatch, fmt::format("the peer sent something other than descriptor {}", block));
    }
    if (!parcel->descriptor) {
      throw Error(Status::failed,
                  "a descriptor of GPU memory did not arrive: is the limit on open files reached?");
    }
    return std::move(parcel->descriptor);
  }
}

}  // namespace

GpuMemory allocate_gpu_memory(int device, std::size_t bytes, std::size_t chunk_bytes) {
  return cuda::allocate_shareable(cuda::open_gpu(device), bytes, chunk_bytes);
}

std::vector<HandleKind> handle_kinds(std::span<const std::byte> bytes) {
  std::vector<HandleKind> kinds = cuda::classify(bytes).handle_kinds;
  try {
    // Memory can allow FABRIC handles on a machine that cannot make them.
    if (std::ranges::count(kinds, HandleKind::fabric) > 0) GpuExport(bytes.first(1), HandleKind::fabric);
  } catch (const Error&) {
    std::erase(kinds, HandleKind::fabric);
  }
  return kinds;
}

GpuExport::GpuExport(std::span<const std::byte> bytes, HandleKind kind)
    : export_(std::make_shared<cuda::Export>(bytes, kind)) {}

std::vector<std::byte> GpuExport::description() const { return wire::encode(export_->description()); }

void GpuExport::send_descriptors(int socket, milliseconds timeout) const {
  const Clock::time_point deadline = deadline_after(timeout);
  for (std::size_t block = 0; block < export_->description().descriptor_count(); ++block) {
    send_descriptor(socket, block, export_->descriptor(block), deadline);
  }
}

bool GpuExport::stale() const { return export_->stale(); }

GpuMemory import_gpu_memory(int device, std::span<const std::byte> description, int socket,
                            milliseconds timeout) {
  const Clock::time_point deadline = deadline_after(timeout);
  cuda::Import pending(cuda::open_gpu(device), wire::decode<cuda::Description>(description));
  if (pending.missing_descriptors() > 0 && socket < 0) {
    throw Error(Status::invalid_argument,
                "this GPU memory was exported as descriptors, which need a Unix socket");
  }
  for (std::size_t block = 0; pending.missing_descriptors() > 0; ++block) {
    pending.add(receive_descriptor(socket, block, deadline).get());
  }
  return pending.finish();
}

}  // namespace kvferry
