// How things end. Threads: plain values, usable from any thread.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "kvferry/export.hpp"

namespace kvferry {

/// The numbers cross the wire, so new ones go at the end.
enum class Status : std::uint8_t {
  landed,            ///< Every byte is in place and visible.
  failed,            ///< One side gave up, or a system call failed.
  cancelled,         ///< One side cancelled, or closed.
  timed_out,         ///< A deadline passed. The reason says what was awaited.
  peer_lost,         ///< The peer could not be reached, died or fell silent.
  mismatch,          ///< The sides differ in layout, dtype, model or wire version.
  duplicate,         ///< Another sender or receiver already has, or had, this room.
  too_large,         ///< Past a slot's size or a stated limit.
  out_of_bounds,     ///< Outside a registered region or a grant.
  unauthorized,      ///< The sides hold different secrets.
  unavailable,       ///< A library, device or transport is missing.
  invalid_argument,  ///< The call itself was wrong.
};

/// How a transfer, a room or a request ended.
struct Outcome {
  Status status = Status::landed;
  std::string reason{};

  [[nodiscard]] bool landed() const { return status == Status::landed; }
  friend bool operator==(const Outcome&, const Outcome&) = default;
};

/// Thrown by set-up and by misuse. How a transfer ended is never thrown.
class KVFERRY_API Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& reason) : std::runtime_error(reason), status_(status) {}
  explicit Error(const Outcome& outcome) : Error(outcome.status, outcome.reason) {}

  [[nodiscard]] Status status() const { return status_; }
  [[nodiscard]] Outcome outcome() const { return {status_, what()}; }

 private:
  Status status_;
};

/// The enumerator's name, such as "timed_out".
KVFERRY_API std::string_view to_string(Status status);
/// The reverse. Throws Error for an unknown name.
KVFERRY_API Status parse_status(std::string_view name);
/// "status: reason", on one printable line.
KVFERRY_API std::string to_string(const Outcome& outcome);
/// Escapes control characters, so that a peer's text stays text on a terminal or in a log.
KVFERRY_API std::string printable(std::string_view text);

}  // namespace kvferry
