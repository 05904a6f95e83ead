// Memory that two processes map: anonymous files, so that nothing is left behind and /dev/shm sets no limit.
#pragma once

#include <cstddef>
#include <span>

#include "support/descriptor.hpp"

namespace kvferry::shm {

/// Zeroed, and sealed so that nobody can shrink it under a reader. Throws Error.
Descriptor make_shared_file(std::size_t size);

class Mapping {
 public:
  enum class Rights : bool { read, read_write };

  /// Maps the whole file. Throws Error, also if it is not sealed.
  Mapping(const Descriptor& file, Rights rights);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  [[nodiscard]] std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

}  // namespace kvferry::shm
