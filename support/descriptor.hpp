#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace kvferry {

/// Owns a file descriptor. A forked child loses it at once, so that peers notice when the parent dies.
class Descriptor {
 public:
  Descriptor() = default;
  /// Takes the result of the system call that `what` describes. Throws Error if that failed.
  Descriptor(int number, std::string_view what);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

std::string errno_text();
/// Throws Error with "cannot WHAT: " and errno's text.
[[noreturn]] void throw_errno(std::string_view what);

}  // namespace kvferry
