// Scratch files, and runs of the real command.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/waiting.hpp"
#include "kit/command.hpp"

namespace kvferry::test {

using tools::Arguments;
using tools::joined;

/// A new folder, removed with all that it holds.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] std::string path(const std::string& name) const { return folder_ / name; }
  /// Returns the file's path.
  [[nodiscard]] std::string write(const std::string& name, const std::string& content) const;
  [[nodiscard]] std::vector<std::string> names() const;

 private:
  std::filesystem::path folder_;
};

std::string read_file(const std::string& path);
std::string random_bytes(std::size_t size, std::uint32_t seed = 1);
/// A safetensors file's bytes, made without the code under test.
std::string safetensors(const std::string& header, const std::string& data);
/// What follows such a file's header.
std::string data_in(const std::string& file);

struct Result {
  int status = 0;  ///< The exit status, or minus the signal.
  std::string out;
  std::string err;

  /// The JSON on stdout, by pointer such as "/shards/0/rank". Values other than strings are JSON text.
  [[nodiscard]] std::map<std::string, std::string> json() const;
};

/// `kvferry ARGUMENTS`, which is killed if it outlives this.
class Process {
 public:
  explicit Process(const Arguments& arguments);
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  [[nodiscard]] std::string first_line() const;
  [[nodiscard]] std::vector<pid_t> children() const;
  void signal(int number) const;
  Result wait();

 private:
  Scratch outputs_;
  pid_t pid_ = 0;
};

inline Result run(const Arguments& arguments) { return Process(arguments).wait(); }

}  // namespace kvferry::test
