#include "transport/verbs/rings.hpp"

#include <arpa/inet.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "support/log.hpp"

namespace kvferry::verbs {
namespace {

// An immediate with this bit returns that many slots. One without it is the length of the next slot.
constexpr std::uint32_t credit_bit = 1U << 31U;
// A busy reader returns slots in batches, to save both sides completions.
constexpr std::uint64_t credit_batch = Rings::slots / 3;
constexpr auto ring_cost = static_cast<std::int64_t>(Rings::ring_bytes);

void require(bool condition) {
  if (!condition) throw Error(Status::mismatch, "the peer broke the staging ring's protocol");
}

struct Unmap {
  void operator()(std::byte* memory) const { munmap(memory, Rings::ring_bytes); }
};

struct Refund {
  void operator()(RingBudget* budget) const { *budget += ring_cost; }
};

}  // namespace

class Rings::Ring {
 public:
  /// Throws Error.
  Ring(std::shared_ptr<Device> device, RingBudget& budget, bool incoming)
      : device_(std::move(device)), charge_(&budget) {
    if (budget.fetch_sub(ring_cost) < ring_cost) throw Error(Status::too_large, "the ring budget is spent");
    void* const memory =
        mmap(nullptr, ring_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw_errno("map a staging ring");
    memory_.reset(static_cast<std::byte*>(memory));
    const std::span bytes(memory_.get(), ring_bytes);
    registration_ = incoming ? device_->register_shared(bytes) : device_->register_private(bytes);
  }

  [[nodiscard]] static std::size_t offset_of(std::uint64_t count) { return count % slots * slot_bytes; }
  [[nodiscard]] std::byte* slot(std::uint64_t count) const { return memory_.get() + offset_of(count); }
  [[nodiscard]] const ibv_mr& keys() const { return *registration_; }

 private:
  const std::shared_ptr<Device> device_;
  const std::unique_ptr<RingBudget, Refund> charge_;
  std::unique_ptr<std::byte, Unmap> memory_;
  Owned<ibv_mr> registration_;  // Released first.
};

// Has `fill` gather into the next slot, and posts it while the caller goes on to gather the one after.
std::size_t Rings::produce(std::size_t limit, auto fill) {
  std::unique_lock lock(mutex_);
  if (queues_ == nullptr || limit == 0 || written_ - std::min(completed_, credited_) == slots) return 0;
  if (!out_) throw Error(Status::failed, "there is no staging ring to write");
  const std::shared_ptr<Ring> ring = out_;
  const std::span space(ring->slot(written_), std::min(limit, longest_));
  lock.unlock();
  fill(space);
  lock.lock();
  const auto length = static_cast<std::uint32_t>(space.size());
  post(WorkId::Kind::slot, {reinterpret_cast<std::uint64_t>(space.data()), length, ring->keys().lkey},
       {peer_.address + Ring::offset_of(written_++), peer_.key}, length);
  return space.size();
}

std::size_t Rings::consume(std::size_t limit, auto take) {
  std::unique_lock lock(mutex_);
  if (queues_ == nullptr || read_ == arrived_) return 0;
  const std::shared_ptr<Ring> ring = in_;
  const std::size_t unread = lengths_[read_ % slots] - read_of_slot_;
  const std::span<const std::byte> part(ring->slot(read_) + read_of_slot_, std::min(limit, unread));
  lock.unlock();
  take(part);
  lock.lock();
  read_of_slot_ += part.size();
  if (part.size() == unread) {
    read_of_slot_ = 0;
    ++read_;
    return_credits(credit_batch);
  }
  return part.size();
}

class Rings::RingPipe final : public Pipe {
 public:
  RingPipe(std::shared_ptr<Rings> rings, std::function<bool()> hung_up)
      : rings_(std::move(rings)), hung_up_(std::move(hung_up)) {}

  std::size_t write(std::span<const std::byte> head, Cursor& payload, std::size_t limit,
                    std::span<const std::byte> tail) override {
    return rings_->produce(head.size() + limit + tail.size(), [&](std::span<std::byte> space) {
      const std::size_t of_head = std::min(head.size(), space.size());
      const std::size_t of_payload = std::min(limit, space.size() - of_head);
      const std::span<std::byte> end = space.subspan(of_head + of_payload);
      std::ranges::copy(head.first(of_head), space.begin());
      if (of_payload > 0) gather(payload, space.subspan(of_head, of_payload));
      std::ranges::copy(tail.first(end.size()), end.begin());
    });
  }

  std::size_t read(std::span<std::byte> into) override {
    return rings_->consume(into.size(), [&](auto part) { std::ranges::copy(part, into.begin()); });
  }

  std::size_t read(Cursor& into, std::size_t limit, Stores stores) override {
    return rings_->consume(limit, [&](auto part) { scatter(part, into, stores); });
  }

  [[nodiscard]] int descriptor() const override { return rings_->bell_.get(); }
  void take_events() override {
    eventfd_t count = 0;
    eventfd_read(descriptor(), &count);
  }
  void arm(bool blocked) override { rings_->arm(blocked); }
  bool hung_up() override { return hung_up_(); }
  bool reserve() override { return rings_->has_outgoing(); }
  void rest() override { rings_->rest(); }

 private:
  const std::shared_ptr<Rings> rings_;
  const std::function<bool()> hung_up_;
};

Rings::Rings(Queues& queues, Counters& counters)
    : device_(queues.port().device),
      longest_(std::min<std::size_t>(slot_bytes, queues.max_message())),
      counters_(counters),
      bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "make an event descriptor"),
      queues_(&queues) {
  for (std::uint32_t i = 0; i < Queues::staging_depth; ++i) queues.post_receive(queues.staging(), 0, {});
}

std::unique_ptr<Pipe> Rings::make_pipe(std::function<bool()> hung_up) {
  return std::make_unique<RingPipe>(shared_from_this(), std::move(hung_up));
}

bool Rings::affordable() const { return *budget_ >= ring_cost; }

std::shared_ptr<Rings::Ring> Rings::make_ring(bool incoming) try {
  return std::make_shared<Ring>(device_, *budget_, incoming);
} catch (const Error& error) {
  log::info("small pieces are not packed for now: {}", error.what());
  return nullptr;
}

std::optional<RingAddress> Rings::open_incoming() {
  std::shared_ptr<Ring> ring = make_ring(true);
  const std::lock_guard lock(mutex_);
  require(!in_);
  if (!ring || queues_ == nullptr) return std::nullopt;
  in_ = std::move(ring);
  return RingAddress{reinterpret_cast<std::uint64_t>(in_->slot(0)), in_->keys().rkey};
}

void Rings::close_incoming() {
  std::shared_ptr<Ring> ring;  // Outlives the lock.
  const std::lock_guard lock(mutex_);
  if (queues_ == nullptr) return;
  require(returned_ == arrived_);
  ring.swap(in_);
}

bool Rings::open_outgoing(RingAddress peer) {
  std::shared_ptr<Ring> ring = make_ring(false);
  const std::lock_guard lock(mutex_);
  if (!ring || out_ || queues_ == nullptr) return false;
  out_ = std::move(ring);
  peer_ = peer;
  return true;
}

bool Rings::has_outgoing() {
  const std::lock_guard lock(mutex_);
  return out_ != nullptr;
}

// With every slot completed and returned, neither NIC has anything left to do with either ring.
void Rings::rest() {
  std::shared_ptr<Ring> ring;  // Outlives the lock.
  const std::lock_guard lock(mutex_);
  if (completed_ == written_ && credited_ == written_) ring.swap(out_);
}

void Rings::arm(bool blocked) {
  const std::lock_guard lock(mutex_);
  (blocked ? space_awaited_ : data_awaited_) = true;
  return_credits(1);
}

void Rings::on_completed(const ibv_wc& completion) {
  const std::lock_guard lock(mutex_);
  const WorkId::Kind kind = id_of(completion).kind;
  if (kind == WorkId::Kind::receive) {
    // First, so that it is there before any credit lets the peer use it.
    queues_->post_receive(queues_->staging(), 0, {});
    require((completion.wc_flags & IBV_WC_WITH_IMM) != 0);
    on_immediate(ntohl(completion.imm_data));
  } else if (kind == WorkId::Kind::slot) {
    ++completed_;
    ring_bell(space_awaited_);
  } else if (kind == WorkId::Kind::credit && credits_under_way_-- == slots) {
    return_credits(1);
  }
}

void Rings::on_immediate(std::uint32_t immediate) {
  const std::uint32_t amount = immediate & ~credit_bit;
  if (amount != immediate) {
    require(amount > 0 && amount <= written_ - credited_);
    credited_ += amount;
    ring_bell(space_awaited_);
  } else {
    require(in_ && amount > 0 && amount <= slot_bytes && arrived_ - returned_ < slots);
    lengths_[arrived_++ % slots] = amount;
    ring_bell(data_awaited_);
  }
}

void Rings::return_credits(std::uint64_t at_least) {
  if (read_ - returned_ < at_least || credits_under_way_ == slots) return;
  const auto amount = static_cast<std::uint32_t>(read_ - std::exchange(returned_, read_));
  ++credits_under_way_;
  post(WorkId::Kind::credit, {}, {}, credit_bit | amount);
}

void Rings::post(WorkId::Kind kind, const ibv_sge& local, RingAddress remote, std::uint32_t immediate) {
  if (queues_ == nullptr) return;
  counters_.work_requests.add();
  counters_.doorbells.add();
  queues_->post_staged(kind, local, remote.address, remote.key, immediate);
}

void Rings::ring_bell(bool& awaited) {
  if (std::exchange(awaited, false)) eventfd_write(bell_.get(), 1);
}

void Rings::stop() {
  const std::lock_guard lock(mutex_);
  queues_ = nullptr;
}

void Rings::free() {
  const std::lock_guard lock(mutex_);
  in_.reset();
  out_.reset();
}

}  // namespace kvferry::verbs
