#include "kit/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "kit/report.hpp"
#include "kit/system.hpp"
#include "kit/usage.hpp"
#include "kit/values.hpp"
#include "kvferry/gpu.hpp"

namespace kvferry::tools {
namespace {

// SplitMix64's mixer, with the low bit of each byte set.
std::uint64_t pattern_word(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t word = seed * 0xD1B54A32D192ED03 + (index + 1) * 0x9E3779B97F4A7C15;
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
  return (word ^ (word >> 31)) | 0x0101010101010101;
}

}  // namespace

std::uint64_t require_memory(std::string_view what, std::initializer_list<std::uint64_t> factors) {
  const auto bytes = product(factors);
  const std::uint64_t available = available_memory();
  if (!bytes || *bytes > available) {
    throw bad_input("{} would take {} of memory, and {} is available", what,
                    bytes ? to_text(Bytes{*bytes}) : "over 16 EiB", to_text(Bytes{available}));
  }
  return *bytes;
}

Mapping::Mapping(std::size_t size) : Mapping(size, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1) {}

Mapping::Mapping(std::size_t size, int descriptor) : Mapping(size, MAP_SHARED | MAP_POPULATE, descriptor) {}

Mapping::Mapping(std::size_t size, int flags, int descriptor) : size_(size) {
  void* const data = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, descriptor, 0);
  if (data == MAP_FAILED) throw system_failure("map memory");
  data_.reset(static_cast<std::byte*>(data), [size](std::byte* start) { munmap(start, size); });
}

std::string_view name_of(Memory memory) { return memory == Memory::ordinary ? "ordinary" : "allocated"; }

Memory parse_memory(std::string_view name) {
  for (const Memory memory : {Memory::ordinary, Memory::allocated}) {
    if (fold(name) == name_of(memory)) return memory;
  }
  throw bad_input("unknown memory '{}'; use ordinary or allocated", name);
}

std::string_view name_of(Device device) { return device == Device::cpu ? "cpu" : "cuda"; }

Flag device_flag(Device& device) {
  const auto parse = [](std::string_view name) {
    for (const Device known : {Device::cpu, Device::cuda}) {
      if (fold(name) == name_of(known)) return known;
    }
    throw bad_input("unknown device '{}'; use cpu or cuda", name);
  };
  return {"--device", "KIND", "cpu, or cuda for pools in GPU memory", into(device, parse), "cpu"};
}

Home::Home(Device device, std::uint64_t rank, Memory on_cpu) : memory(on_cpu) {
  if (device == Device::cuda) gpu = static_cast<int>(rank % static_cast<std::uint64_t>(gpu_count()));
}

Pool::Pool(Engine& engine, const Home& home, std::size_t size, const std::string& name) {
  if (home.gpu) {
    mapping_ = Mapping(size);
    gpu_memory_ = allocate_gpu_memory(*home.gpu, size);
    region_ = engine.register_memory(gpu_memory_.data(), size, name);
  } else if (home.memory == Memory::ordinary) {
    mapping_ = Mapping(size);
    region_ = engine.register_memory(mapping_.bytes().data(), size, name);
  } else {
    region_ = engine.allocate(size, name);
  }
  clear(bytes());
  upload();
}

void Pool::upload() const {
  if (bytes().data() != region_.data()) copy_memory(region_.bytes(), bytes());
}

void Pool::download() const {
  if (bytes().data() != region_.data()) copy_memory(bytes(), region_.bytes());
}

void fill_pattern(std::span<std::byte> bytes, std::uint64_t seed, std::uint64_t offset) {
  constexpr std::size_t word_bytes = sizeof(std::uint64_t);
  for (std::size_t done = 0; done < bytes.size();) {
    const std::uint64_t word = pattern_word(seed, (offset + done) / word_bytes);
    if ((offset + done) % word_bytes == 0 && bytes.size() - done >= word_bytes) {
      std::memcpy(&bytes[done], &word, word_bytes);
      done += word_bytes;
    } else {
      bytes[done] = std::as_bytes(std::span(&word, 1))[(offset + done) % word_bytes];
      ++done;
    }
  }
}

bool has_pattern(std::span<const std::byte> bytes, std::uint64_t seed, std::uint64_t offset) {
  std::array<std::byte, 1024> expected{};
  for (std::size_t done = 0; done < bytes.size(); done += expected.size()) {
    const std::size_t size = std::min(expected.size(), bytes.size() - done);
    fill_pattern({expected.data(), size}, seed, offset + done);
    if (std::memcmp(&bytes[done], expected.data(), size) != 0) return false;
  }
  return true;
}

void clear(std::span<std::byte> bytes) { std::memset(bytes.data(), 0, bytes.size()); }

bool is_clear(std::span<const std::byte> bytes) {
  return bytes.empty() ||
         (bytes[0] == std::byte{0} && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

}  // namespace kvferry::tools
