// The limits that `bench write` compares kvferry with. They check nothing, both sides know the pieces
// beforehand, and they spin, but only inside write() and take().
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "kit/deadline.hpp"
#include "kit/message.hpp"

namespace kvferry::tools {

/// One side's pieces, seen as one run of bytes.
struct Scattered {
  std::byte* pool = nullptr;
  std::span<const std::uint64_t> offsets{};
  std::uint64_t piece_size = 0;

  [[nodiscard]] std::uint64_t bytes() const { return offsets.size() * piece_size; }

  /// Calls `visit(address, length)` for each part of the `length` bytes at `position`.
  void each_part(std::uint64_t position, std::uint64_t length, auto visit) const {
    std::uint64_t skipped = position % piece_size;
    for (std::size_t piece = position / piece_size; length > 0; ++piece, skipped = 0) {
      prefetch(piece + pieces_ahead);
      const std::uint64_t part = std::min(length, piece_size - skipped);
      visit(pool + offsets[piece] + skipped, part);
      length -= part;
    }
  }

  void pack(std::uint64_t position, std::span<std::byte> frame) const {
    each_part(position, frame.size(), [to = frame.data()](const std::byte* from, std::size_t length) mutable {
      std::memcpy(to, from, length);
      to += length;
    });
  }

  void unpack(std::uint64_t position, std::span<const std::byte> frame) const {
    each_part(position, frame.size(), [from = frame.data()](std::byte* to, std::size_t length) mutable {
      std::memcpy(to, from, length);
      from += length;
    });
  }

 private:
  static constexpr std::size_t pieces_ahead = 8;

  // The hardware finds the rest of a piece, but cannot guess where one starts. Forced inline, because GCC
  // drops calls to a function that does nothing but prefetch.
  [[gnu::always_inline]] void prefetch(std::size_t piece) const {
    if (piece >= offsets.size()) return;
    for (std::uint64_t line = 0; line < std::min<std::uint64_t>(piece_size, 256); line += 64) {
      __builtin_prefetch(pool + offsets[piece] + line);
    }
  }
};

/// Spins until `ready()`. Now and then it yields, in case the other side needs this very core.
void spin_until(const Deadline& deadline, auto ready) {
  constexpr auto patience = std::chrono::seconds(15);
  Clock::time_point give_up = Clock::time_point::max();
  for (std::uint32_t tries = 1; !ready(); ++tries) {
    if (tries % 1024 != 0) continue;
    deadline.check("timing the baseline");
    const Clock::time_point now = Clock::now();
    give_up = std::min(give_up, now + patience);
    if (now > give_up) throw Error(Status::peer_lost, "the baseline's other side has stopped");
    std::this_thread::yield();
  }
}

class Baseline {
 public:
  virtual ~Baseline() = default;

  /// Its ways of moving the bytes. The fastest counts.
  [[nodiscard]] virtual std::vector<std::string> methods() const = 0;
  /// At the source: moves every piece, and returns when they are placed.
  virtual void write(std::size_t method) = 0;
  /// At the target: places what one write() moves.
  virtual void take(std::size_t method) = 0;
};

/// The target offers a baseline, and the source joins it with the invitation.
struct BaselineOffer {
  std::unique_ptr<Baseline> baseline;
  Message invitation;
};

BaselineOffer offer_socket(const Scattered& target, const Deadline& deadline, const std::string& listen_host);
std::unique_ptr<Baseline> join_socket(const Scattered& source, const Deadline& deadline,
                                      const std::string& host, const Message& invitation);
BaselineOffer offer_ring(const Scattered& target, const Deadline& deadline);
std::unique_ptr<Baseline> join_ring(const Scattered& source, const Deadline& deadline,
                                    const Message& invitation);

}  // namespace kvferry::tools
