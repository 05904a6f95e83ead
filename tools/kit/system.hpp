// Descriptors and signals.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "kit/deadline.hpp"
#include "kvferry/outcome.hpp"

namespace kvferry::tools {

/// "cannot WHAT: " and errno's text.
Error system_failure(std::string_view what, Status status = Status::failed);

/// Owns a file descriptor.
class Handle {
 public:
  Handle() = default;
  /// Takes the result of the system call that `what` describes. Throws Error if that failed.
  Handle(int number, std::string_view what, Status status = Status::failed) : number_(number) {
    if (number < 0) throw system_failure(what, status);
  }
  Handle(Handle&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Handle& operator=(Handle&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle() {
    if (number_ >= 0) close(number_);
  }

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

/// The first of the descriptors that is readable within `timeout`.
std::optional<int> first_readable(std::initializer_list<int> descriptors, std::chrono::milliseconds timeout);

std::uint64_t random_id();

/// Turns SIGINT and SIGTERM into events for the rest of the process's life. Make it before any thread.
class Interrupts {
 public:
  Interrupts();

  [[nodiscard]] int descriptor() const { return signals_.get(); }
  /// Waits, showing progress, until `descriptor` is readable. Otherwise says why the command must give up.
  [[nodiscard]] std::optional<Error> await(int descriptor, const Deadline& deadline,
                                           std::string_view doing) const;

 private:
  Handle signals_;
};

}  // namespace kvferry::tools
