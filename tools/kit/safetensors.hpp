// The safetensors format: the header's length in 8 little-endian bytes, a JSON header, then the tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "kit/system.hpp"
#include "kvferry/dtype.hpp"

namespace kvferry::tools {

struct TensorInfo {
  DType dtype = DType::float32;
  std::vector<std::uint64_t> shape{};
  std::uint64_t start = 0;  ///< In the file.
  std::uint64_t bytes = 0;
};

/// Its calls throw Error with `invalid_argument`, naming the file and what is wrong with it.
class SafetensorsReader {
 public:
  static constexpr std::uint64_t max_header_bytes = std::uint64_t{16} << 20;
  static constexpr int max_nesting = 8;

  explicit SafetensorsReader(std::string path);

  [[nodiscard]] bool has(const std::string& name) const { return entries_.contains(name); }
  /// Only the tensors that are asked for need a dtype that kvferry knows.
  [[nodiscard]] TensorInfo tensor(const std::string& name) const;
  /// Fills `bytes` from the file, at `position`.
  void read(std::uint64_t position, std::span<std::byte> bytes) const;
  [[nodiscard]] Error refusal(const std::string& why) const;

 private:
  struct Entry {
    std::string dtype;
    std::vector<std::uint64_t> shape;
    std::uint64_t begin = 0;
    std::uint64_t end = 0;
  };

  [[nodiscard]] std::string read_header(std::uint64_t file_bytes) const;
  void check_syntax(const std::string& header) const;
  void parse_entries(const std::string& header);
  void check_coverage(std::uint64_t data_bytes) const;

  std::string path_;
  Handle file_;
  std::uint64_t data_start_ = 0;
  std::map<std::string, Entry> entries_;
};

struct Tensor {
  DType dtype = DType::float32;
  std::vector<std::uint64_t> shape{};
  std::span<const std::byte> bytes{};
};

/// The file appears whole or not at all, and one that was there stays as it is until then.
class SafetensorsWriter {
 public:
  /// Throws Error with `invalid_argument` if the file could not be written. It leaves nothing on disk.
  explicit SafetensorsWriter(const std::string& path);

  /// Throws Error.
  void write(const std::map<std::string, Tensor>& tensors) const;

 private:
  std::filesystem::path path_;
};

}  // namespace kvferry::tools
