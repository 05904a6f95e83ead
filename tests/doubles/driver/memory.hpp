// A device address is inaccessible to the CPU. Its bytes lie at a second, hidden address, in a memory file
// that other processes can map.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "double.hpp"

namespace kvferry::doubles {

inline constexpr std::size_t granularity = 2 << 20;
inline constexpr std::size_t gpu_bytes = std::size_t{80} << 30U;

/// Says where an allocation's bytes are. Every kind of shareable handle holds one.
struct Ticket {
  static constexpr std::uint64_t valid = 0x74656b6369546f4e;

  std::uint64_t magic = valid;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  pid_t owner = 0;
  int file = -1;  ///< In the owner's process, which must therefore live until the import.
  int gpu = no_gpu;
  unsigned handle_types = 0;
};

class Allocation {
 public:
  Allocation(std::size_t size, int gpu, unsigned handle_types);
  /// Null if the ticket is not a live process's. `announced` lets the owner see that it is open.
  static std::shared_ptr<Allocation> open(const Ticket& ticket, bool announced);
  Allocation(const Ticket& ticket, int file, bool announced);
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation();

  [[nodiscard]] const Ticket& ticket() const { return ticket_; }
  [[nodiscard]] std::byte* bytes() const { return bytes_; }
  [[nodiscard]] unsigned exportable_types() const { return imported_ ? 0 : ticket_.handle_types; }
  /// From now on its bytes outlive it.
  const Ticket& share();
  [[nodiscard]] bool open_elsewhere() const;

 private:
  Ticket ticket_;
  std::byte* bytes_;
  bool imported_;
  bool shared_ = false;
};

struct Mapping : Counted {
  enum class Kind : std::uint8_t { legacy, opened, vmm, pinned, managed };

  Kind kind = Kind::legacy;
  std::shared_ptr<Allocation> allocation;
  std::uint64_t address = 0;
  std::uint64_t buffer_id = 0;
  unsigned readers = 0;  ///< A bit for each GPU.
  unsigned writers = 0;
  int opens = 1;

  [[nodiscard]] std::uint64_t size() const { return allocation->ticket().size; }
};

/// Hold `mutex` to use it.
struct AddressSpace {
  /// At `address`, or at a new one if that is 0. Host kinds are where their bytes are.
  Mapping& add(Mapping::Kind kind, std::shared_ptr<Allocation> allocation, std::uint64_t address = 0);
  void remove(const Mapping& mapping);
  Mapping* find(std::uint64_t address);

  std::mutex mutex;
  std::map<std::uint64_t, Mapping> mappings;
  std::map<std::uint64_t, std::uint64_t> reservations;  ///< Sizes by address.
  std::uint64_t last_buffer_id = 0;
};

extern AddressSpace& space;

/// Addresses that crash the CPU, or 0.
std::uint64_t reserve_addresses(std::size_t size);
void free_addresses(std::uint64_t address, std::size_t size);

inline std::byte* as_pointer(std::uint64_t address) {
  return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace kvferry::doubles
