// What crosses a pipe: frames, each a header and `length` bytes.
//
// A transfer is a `begin`, then each `part` with its `data` frames, then an `end` or an `abort`. A loan has
// no data frames. A pipe carries one transfer at a time, with messages between its frames.
#pragma once

#include <cstdint>

#include "kvferry/detail/wire.hpp"
#include "transport/lane.hpp"
#include "transport/loans.hpp"
#include "transport/transfer.hpp"

namespace kvferry {

enum class FrameKind : std::uint32_t {
  link_message,  ///< Between the two links.
  user_message,  ///< Between the links' users.
  begin,         ///< Begin, and the outline of the destination.
  part,          ///< The destination's Pieces and, for a loan, the source's.
  data,
  end,
  abort,  ///< The writer stopped, and may have filled its last frame with zeroes.
};

struct FrameHeader {
  /// Holds both sides of the largest batch. Memory is taken only as the bytes arrive.
  static constexpr std::uint32_t max_length = 1U << 30U;

  FrameKind kind{};
  std::uint32_t length = 0;
};

/// Unless `none`, no data follows: the target copies from the source.
enum class Lending : std::uint8_t {
  none,
  host,
  gpu,
  gpu_unclaimed,  ///< Without a shared word, so the target asks afterwards whether the source was still held.
};

struct Begin {
  TransferId transfer = 0;
  TransferId answers = 0;  ///< The read that this serves. Its destination is then the reader's to know.
  std::uint64_t bytes = 0;
  Mark mark{};
  Lending lending = Lending::none;
  Loans::Claim claim = 0;

  static auto members(auto& self) {
    return std::tie(self.transfer, self.answers, self.bytes, self.mark, self.lending, self.claim);
  }
};

[[noreturn]] inline void throw_broken_protocol() {
  throw Error(Status::mismatch, "the peer broke the wire protocol");
}

/// Appends a frame whose body `fill(out)` appends.
void append_frame(wire::Bytes& out, FrameKind kind, auto fill) {
  const std::size_t start = out.size();
  out.resize(start + sizeof(FrameHeader));
  fill(out);
  const FrameHeader header{kind, static_cast<std::uint32_t>(out.size() - start - sizeof header)};
  std::memcpy(&out[start], &header, sizeof header);
}

/// Frees a buffer that a large batch has grown.
template <class T>
void trim(std::vector<T>& buffer) {
  constexpr std::size_t kept_bytes = 16 << 10;
  if (buffer.capacity() * sizeof(T) > kept_bytes) buffer.shrink_to_fit();
}

/// What a lane over a pipe needs from its link.
class StreamHost : public LaneHost {
 public:
  /// May throw Error, which breaks the lane.
  virtual void on_frame(FrameKind kind, std::span<const std::byte> body) = 0;
  /// Our open read of that id, or null.
  virtual std::shared_ptr<Transfer> find_read(TransferId transfer) = 0;
  /// As Loans::borrow(). Throws Error.
  virtual std::unique_ptr<Pull> borrow_from_gpu(const Pieces& source, Access& destination) = 0;
  /// In place of on_arrival(), for an unclaimed loan.
  virtual void on_pulled(TransferId transfer) = 0;
};

}  // namespace kvferry
