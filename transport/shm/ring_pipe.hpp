#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "support/descriptor.hpp"
#include "transport/pipe.hpp"

namespace kvferry::shm {

inline constexpr std::size_t message_ring_bytes = 64 << 10;
inline constexpr std::size_t bulk_ring_bytes = 2 << 20;

/// The bytes that an engine's bulk rings may still take.
using RingBudget = std::atomic<std::int64_t>;

enum class End : std::uint8_t { dialer, acceptor };

/// The memory of one pipe: a ring for each direction. A ring takes none until it is used.
Descriptor make_ring_file(std::size_t ring_bytes);

/// A pipe over that memory. The Unix socket wakes a sleeping peer and shows when it has died. Throws Error.
std::unique_ptr<Pipe> make_pipe(Descriptor socket, const Descriptor& file, std::size_t ring_bytes, End end,
                                RingBudget& budget);

}  // namespace kvferry::shm
