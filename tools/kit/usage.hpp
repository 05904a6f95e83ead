// What this process uses, as the kernel counts it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kvferry::tools {

std::uint64_t available_memory();
/// What malloc has handed out, to all threads, and not got back.
std::uint64_t heap_in_use();

/// Finds the resident memory that an engine adds to the process. Make it just before the engine.
class MemoryMeter {
 public:
  /// Returns what `make` does, and leaves the memory that it took out of the count.
  auto excluding(auto make) {
    const Exclusion exclusion(*this);
    return make();
  }

  /// The most so far. A peer's pool that the engine has mapped, being as large as `own_pool`, is left out.
  [[nodiscard]] std::uint64_t peak(std::span<const std::byte> own_pool) const;

 private:
  // Unsigned arithmetic wraps, so the two steps add the difference.
  struct Exclusion {
    explicit Exclusion(MemoryMeter& owner) : meter(owner) { meter.others_ -= resident(); }
    ~Exclusion() { meter.others_ += resident(); }
    MemoryMeter& meter;
  };

  static std::uint64_t resident();

  std::uint64_t others_ = resident();
};

/// Sleeps for a second or so. Returns the microseconds of CPU that the other threads used in each second.
std::uint64_t idle_cpu_microseconds();

}  // namespace kvferry::tools
