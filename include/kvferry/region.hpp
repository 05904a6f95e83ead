// Registered memory. Threads: const members from any thread; moving or resetting needs sole use.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>

namespace kvferry {

/// Never reused, also by a restarted engine, so an id is its own generation.
using RegionId = std::uint64_t;

/// Names a region of this engine without owning it.
struct LocalRegion {
  RegionId id = 0;
  std::uint64_t size = 0;
};

/// Names a region of a peer.
struct RemoteRegion {
  RegionId id = 0;
  std::uint64_t size = 0;
  std::uint64_t address = 0;  ///< In the peer's process.
  std::string name{};
};

/// Owns one registration. Once it is reset or destroyed, nothing touches the memory again: transfers that
/// still use it fail. It may outlive its engine.
class Region {
 public:
  Region() = default;
  Region(RegionId id, std::span<std::byte> bytes, std::shared_ptr<void> registration)
      : id_(id), bytes_(bytes), registration_(std::move(registration)) {}
  Region(Region&& other) noexcept { *this = std::move(other); }
  Region& operator=(Region&& other) noexcept {
    id_ = std::exchange(other.id_, 0);
    bytes_ = std::exchange(other.bytes_, {});
    registration_ = std::move(other.registration_);
    return *this;
  }
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region() = default;

  [[nodiscard]] RegionId id() const { return id_; }
  [[nodiscard]] std::byte* data() const { return bytes_.data(); }
  [[nodiscard]] std::size_t size() const { return bytes_.size(); }
  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }
  operator LocalRegion() const { return {id_, bytes_.size()}; }

  void reset() { *this = Region(); }

 private:
  RegionId id_ = 0;
  std::span<std::byte> bytes_;
  std::shared_ptr<void> registration_;
};

}  // namespace kvferry
