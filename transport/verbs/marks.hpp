// The small SEND that follows a write's data on each queue pair, and how the target adds them up.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <unordered_map>

#include "transport/lane.hpp"
#include "transport/verbs/queues.hpp"

namespace kvferry::verbs {

/// A SEND vouches only for the writes before it on its own queue pair. The note follows in one of the marks.
struct MarkHeader {
  TransferId transfer = 0;
  WindowId window = no_window;
  std::uint64_t bytes = 0;  ///< On this queue pair.
  std::uint64_t total = 0;  ///< On all of them.
  std::uint32_t chunk = 0;
  std::uint16_t last = 0;
  std::uint16_t note_bytes = 0;
};

/// Registered buffers for the marks of each queue pair, in both directions.
class Mailbox {
 public:
  /// Throws Error.
  explicit Mailbox(const Queues& queues);

  /// How many marks may be under way on one queue pair.
  [[nodiscard]] std::size_t outgoing_slots() const { return outgoing_; }
  /// Fills a slot and says what to send.
  ibv_sge write(std::size_t queue, std::size_t slot, MarkHeader header, std::string_view note);

  [[nodiscard]] ibv_sge incoming(std::size_t queue, std::size_t slot) const;
  [[nodiscard]] std::span<const std::byte> read(std::size_t queue, std::size_t slot, std::size_t size) const;

 private:
  static constexpr std::size_t slot_bytes = sizeof(MarkHeader) + Mark::max_note_bytes;

  [[nodiscard]] std::byte* at(std::size_t queue, std::size_t slot) const;

  const std::size_t incoming_;
  const std::size_t outgoing_;
  std::unique_ptr<std::byte, void (*)(void*)> memory_;
  Owned<ibv_mr> registration_;
};

class MarkCollector {
 public:
  /// Writes with some marks here and others not. A sender posts all of a write's marks at once, so its
  /// outgoing slots and our receives keep it well below this.
  static constexpr std::size_t max_partial = 256;

  /// The arrival that `message` completes, if any. Throws Error. Trusts nothing in `message`.
  std::optional<Arrival> add(std::span<const std::byte> message);

 private:
  struct Partial {
    Arrival arrival;
    std::uint64_t total = 0;
  };

  std::unordered_map<TransferId, Partial> partial_;
};

}  // namespace kvferry::verbs
