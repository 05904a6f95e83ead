// Staging rings over a queue pair of their own.
//
// A ring is a few slots. The writer gathers into one of its own and writes it to the peer's, with its length
// as the immediate. The reader scatters from there and returns the slot as a credit, in an empty write's
// immediate. There is a receive for every slot and every credit that can be under way, so none ever waits.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "support/counters.hpp"
#include "support/descriptor.hpp"
#include "transport/staging.hpp"
#include "transport/verbs/queues.hpp"

namespace kvferry::verbs {

/// The lane polls for it, and the pipe's two users copy with no lock held.
class Rings final : public Staging, public std::enable_shared_from_this<Rings> {
 public:
  static constexpr std::size_t slots = Queues::staging_depth / 2;
  /// The page beyond a power of two keeps a frame's header from costing a slot of its own.
  static constexpr std::size_t slot_bytes = (128 + 4) << 10;
  static constexpr std::size_t ring_bytes = slots * slot_bytes;

  /// `queues` are connected, and live until stop(). Throws Error.
  Rings(Queues& queues, Counters& counters);

  /// Before any ring is opened. The budget lives until free().
  void draw_on(RingBudget& budget) { budget_ = &budget; }
  /// A successful completion of the staging queue pair. Throws Error.
  void on_completed(const ibv_wc& completion);
  /// Nothing is posted or read from now on.
  void stop();
  /// Only once the queue pair is gone.
  void free();

  std::unique_ptr<Pipe> make_pipe(std::function<bool()> hung_up) override;
  [[nodiscard]] bool affordable() const override;
  std::optional<RingAddress> open_incoming() override;
  void close_incoming() override;
  bool open_outgoing(RingAddress peer) override;
  [[nodiscard]] bool has_outgoing() override;

 private:
  class Ring;
  class RingPipe;

  std::shared_ptr<Ring> make_ring(bool incoming);
  std::size_t produce(std::size_t limit, auto fill);
  std::size_t consume(std::size_t limit, auto take);
  void arm(bool blocked);
  void rest();

  // Under the mutex.
  void on_immediate(std::uint32_t immediate);
  void return_credits(std::uint64_t at_least);
  void post(WorkId::Kind kind, const ibv_sge& local, RingAddress remote, std::uint32_t immediate);
  void ring_bell(bool& awaited);

  const std::shared_ptr<Device> device_;
  const std::size_t longest_;
  Counters& counters_;
  RingBudget* budget_ = nullptr;
  const Descriptor bell_;

  std::mutex mutex_;
  Queues* queues_;  // Null once stopped.
  bool data_awaited_ = false;
  bool space_awaited_ = false;

  // The counts are of slots, ever. A copy under way holds its ring too.
  std::shared_ptr<Ring> out_;
  RingAddress peer_;
  std::uint64_t written_ = 0;
  std::uint64_t completed_ = 0;
  std::uint64_t credited_ = 0;

  std::shared_ptr<Ring> in_;
  std::array<std::uint32_t, slots> lengths_{};
  std::uint64_t arrived_ = 0;
  std::uint64_t read_ = 0;
  std::uint64_t returned_ = 0;
  std::size_t read_of_slot_ = 0;  // Bytes.
  std::size_t credits_under_way_ = 0;
};

}  // namespace kvferry::verbs
