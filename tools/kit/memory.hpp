// Pools, and bytes to fill them with.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "kit/command.hpp"
#include "kvferry/engine.hpp"
#include "kvferry/vmm.hpp"

namespace kvferry::tools {

/// The product of `factors`, in bytes. Refuses it as bad input if the machine has less memory available.
std::uint64_t require_memory(std::string_view what, std::initializer_list<std::uint64_t> factors);

/// Owns mapped memory.
class Mapping {
 public:
  Mapping() = default;
  /// Private and zeroed. A page costs nothing until it is touched.
  explicit Mapping(std::size_t size);
  /// The start of a file, shared with other processes.
  Mapping(std::size_t size, int descriptor);

  [[nodiscard]] std::span<std::byte> bytes() const { return {data_.get(), size_}; }

 private:
  Mapping(std::size_t size, int flags, int descriptor);

  std::shared_ptr<std::byte> data_;
  std::size_t size_ = 0;
};

enum class Memory : std::uint8_t { ordinary, allocated };

std::string_view name_of(Memory memory);
Memory parse_memory(std::string_view name);

enum class Device : std::uint8_t { cpu, cuda };

std::string_view name_of(Device device);
Flag device_flag(Device& device);

/// Where a pool lies.
struct Home {
  Home(Memory kind) : memory(kind) {}
  /// Ranks take the GPUs in turn. Throws Error if `cuda` has none.
  Home(Device device, std::uint64_t rank, Memory on_cpu = Memory::ordinary);

  Memory memory;
  std::optional<int> gpu;
};

/// Registered, zeroed memory whose pages are all present.
class Pool {
 public:
  Pool(Engine& engine, const Home& home, std::size_t size, const std::string& name);

  /// What the CPU fills and checks. Of GPU memory that is a copy, which the next two keep in step.
  [[nodiscard]] std::span<std::byte> bytes() const {
    return gpu_memory_.bytes().empty() ? region_.bytes() : mapping_.bytes();
  }
  void upload() const;
  void download() const;

  [[nodiscard]] const Region& region() const { return region_; }

 private:
  Mapping mapping_;
  GpuMemory gpu_memory_;
  Region region_;  // Released first.
};

/// Writes the part that starts at `offset` of an endless sequence, which differs by seed and has no zeros.
void fill_pattern(std::span<std::byte> bytes, std::uint64_t seed, std::uint64_t offset = 0);
bool has_pattern(std::span<const std::byte> bytes, std::uint64_t seed, std::uint64_t offset = 0);
void clear(std::span<std::byte> bytes);
bool is_clear(std::span<const std::byte> bytes);

}  // namespace kvferry::tools
