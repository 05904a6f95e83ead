// What a command prints. A report is described once, and becomes a table or JSON.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace kvferry::tools {

struct Bytes {
  std::uint64_t count;
};
struct Seconds {
  double count;
};
struct BytesPerSecond {
  double count;
};

inline BytesPerSecond rate_of(std::uint64_t bytes, double seconds) {
  return {static_cast<double>(bytes) / seconds};
}

/// JSON gets the plain number where a table picks a unit.
using Value = std::variant<bool, std::uint64_t, double, std::string, Bytes, Seconds, BytesPerSecond>;

std::string to_text(const Value& value);

struct Field {
  std::string key;    ///< For JSON.
  std::string label;  ///< For tables.
  Value value;
};

using Record = std::vector<Field>;

struct Report {
  Record summary{};
  std::string list_key{};
  std::vector<Record> list{};  ///< Each has the same fields.
};

/// Writes to stdout and flushes. Throws Error if that fails.
void print_line(std::string_view text);
void print(const Report& report, bool json);
/// Prints the report with a last field `verified`, and then throws Error if that is false.
void print_verified(Report report, bool verified, bool json);
/// One line on stderr.
void complain(std::string_view text);

/// A line on stderr that is rewritten in place and finally erased. Silent unless that is a terminal.
class Progress {
 public:
  Progress() = default;
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void show(std::string_view text);

 private:
  bool shown_ = false;
};

}  // namespace kvferry::tools
