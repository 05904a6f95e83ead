#pragma once

#include <cstddef>
#include <span>

#include "transport/copy.hpp"
#include "transport/cursor.hpp"

namespace kvferry {

class Loans;

/// A reliable stream of bytes in each direction. One thread may write while another reads. Nothing blocks:
/// each call returns how many bytes it moved. A broken pipe throws Error, though not before everything that
/// had arrived has been read.
class Pipe {
 public:
  Pipe() = default;
  Pipe(const Pipe&) = delete;
  Pipe& operator=(const Pipe&) = delete;
  virtual ~Pipe() = default;

  /// Sends, in this order, `head`, `limit` bytes of `payload`, which it advances, and `tail`.
  virtual std::size_t write(std::span<const std::byte> head, Cursor& payload, std::size_t limit,
                            std::span<const std::byte> tail) = 0;
  virtual std::size_t read(std::span<std::byte> into) = 0;
  virtual std::size_t read(Cursor& into, std::size_t limit, Stores stores) = 0;

  /// Raises edge-triggered events, for reading and, if `watch_writable`, for writing.
  [[nodiscard]] virtual int descriptor() const = 0;
  [[nodiscard]] virtual bool watch_writable() const { return false; }
  /// The reader's call, after an event on the descriptor.
  virtual void take_events() {}
  /// Asks for an event when there is something to read and, if `blocked`, when there is space to write.
  virtual void arm(bool /*blocked*/) {}

  /// Whether the peer has closed its end, even if there are bytes left to read.
  virtual bool hung_up() = 0;
  /// Makes closing drop what is still queued, so that the peer sees the hang-up at once.
  virtual void drop_on_close() {}

  /// Takes the memory that writing needs from the engine's budget. False if that is spent.
  virtual bool reserve() { return true; }
  /// The writer's call. Gives that memory back, if the peer has read everything.
  virtual void rest() {}

  /// Null unless the peer can read our memory in place.
  virtual Loans* loans() { return nullptr; }
};

}  // namespace kvferry
