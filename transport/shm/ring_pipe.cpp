#include "transport/shm/ring_pipe.hpp"

#include <sys/mman.h>

#include <array>
#include <cstring>

#include "support/passing.hpp"
#include "transport/shm/mapped_loans.hpp"
#include "transport/shm/shared_file.hpp"

namespace kvferry::shm {
namespace {

// The two sides copy at once, this much at a time.
constexpr std::size_t step_bytes = 64 << 10;
// A whole page, also where pages are large.
constexpr std::size_t header_bytes = 64 << 10;
// Cache lines are fetched in pairs.
constexpr std::size_t apart = 128;

struct Position {
  alignas(apart) std::atomic<std::uint64_t> bytes;    // Ever written, or ever read.
  alignas(apart) std::atomic<std::uint32_t> awaited;  // The other side sleeps until `bytes` changes.
};

// The peer can write anything here at any time, so positions are copied and checked before use.
struct RingHeader {
  Position written;
  Position read;
  alignas(apart) std::atomic<std::uint32_t> closed;
  alignas(apart) MappedLoans::Claims claims;
};
static_assert(2 * sizeof(RingHeader) <= header_bytes);

struct Ring {
  Ring(std::span<std::byte> file, std::size_t ring_bytes, bool first)
      : header(reinterpret_cast<RingHeader*>(file.data())[first ? 0 : 1]),
        data(file.subspan(header_bytes + (first ? 0 : ring_bytes), ring_bytes)) {}

  /// The next contiguous part, of at most `limit` bytes.
  [[nodiscard]] std::span<std::byte> next(std::size_t limit) const {
    const std::size_t at = position & (data.size() - 1);
    return data.subspan(at, std::min({limit, step_bytes, data.size() - at, stop - position}));
  }

  void set_stop(std::uint64_t value) {
    if (value - position > data.size()) throw Error(Status::mismatch, "the peer corrupted the shared ring");
    stop = value;
  }

  RingHeader& header;
  std::span<std::byte> data;
  alignas(apart) std::uint64_t position = 0;  // Ours.
  std::uint64_t stop = 0;                     // How far the peer lets us go, when we last looked.
};

// Moves what fits out of `from`, and returns the space that is left.
std::span<std::byte> fill(std::span<std::byte> space, std::span<const std::byte>& from) {
  const std::size_t size = std::min(space.size(), from.size());
  std::copy_n(from.begin(), size, space.begin());
  from = from.subspan(size);
  return space.subspan(size);
}

std::shared_ptr<Mapping> map_rings(const Descriptor& file, std::size_t ring_bytes) {
  auto mapping = std::make_shared<Mapping>(file, Mapping::Rights::read_write);
  if (mapping->bytes().size() != header_bytes + 2 * ring_bytes) {
    throw Error(Status::mismatch, "the peer's shared ring has another size");
  }
  return mapping;
}

class RingPipe final : public Pipe {
 public:
  RingPipe(Descriptor socket, const Descriptor& file, std::size_t ring_bytes, End end, RingBudget& budget)
      : socket_(std::move(socket)),
        mapping_(map_rings(file, ring_bytes)),
        out_(mapping_->bytes(), ring_bytes, end == End::dialer),
        in_(mapping_->bytes(), ring_bytes, end != End::dialer),
        loans_(socket_.get(), {mapping_, &out_.header.claims}, in_.header.claims),
        budget_(budget) {}

  ~RingPipe() override {
    out_.header.closed = 1;
    if (reserved_) budget_ += std::ssize(out_.data);
  }

  std::size_t write(std::span<const std::byte> head, Cursor& payload, std::size_t limit,
                    std::span<const std::byte> tail) override {
    const std::size_t total = head.size() + limit + tail.size();
    std::size_t done = 0;
    while (done < total) {
      if (out_.stop - out_.position < total - done) out_.set_stop(out_.header.read.bytes + out_.data.size());
      const std::span<std::byte> space = out_.next(total - done);
      if (space.empty()) break;
      const std::span<std::byte> after_head = fill(space, head);
      const std::size_t from_payload = std::min(after_head.size(), limit);
      if (from_payload > 0) gather(payload, after_head.first(from_payload));
      limit -= from_payload;
      fill(after_head.subspan(from_payload), tail);
      done += space.size();
      publish(out_.header.written, out_.position += space.size());
    }
    return done;
  }

  std::size_t read(std::span<std::byte> into) override {
    return consume(into.size(), [&](std::span<const std::byte> part) {
      std::ranges::copy(part, into.begin());
      into = into.subspan(part.size());
    });
  }

  std::size_t read(Cursor& into, std::size_t limit, Stores stores) override {
    return consume(limit, [&](std::span<const std::byte> part) { scatter(part, into, stores); });
  }

  [[nodiscard]] int descriptor() const override { return socket_.get(); }
  void take_events() override { peer_gone_ = !loans_.take_parcels() || peer_gone_; }

  void arm(bool blocked) override {
    in_.header.written.awaited = 1;
    if (blocked) out_.header.read.awaited = 1;
  }

  bool hung_up() override { return peer_gone_ || in_.header.closed != 0; }

  bool reserve() override {
    if (reserved_) return true;
    reserved_ = (budget_ -= std::ssize(out_.data)) >= 0;
    if (!reserved_) budget_ += std::ssize(out_.data);
    return reserved_;
  }

  void rest() override {
    if (!reserved_ || out_.header.read.bytes != out_.position) return;
    madvise(out_.data.data(), out_.data.size(), MADV_REMOVE);
    budget_ += std::ssize(out_.data);
    reserved_ = false;
  }

  Loans* loans() override { return &loans_; }

 private:
  std::size_t consume(std::size_t limit, auto take) {
    std::size_t done = 0;
    while (done < limit) {
      if (in_.stop == in_.position) in_.set_stop(in_.header.written.bytes);
      const std::span<const std::byte> part = in_.next(limit - done);
      if (part.empty()) break;
      take(part);
      done += part.size();
      in_.position += part.size();
      // A header followed by more is not worth a store that the writer's core has to fetch.
      if (in_.position == in_.stop || part.size() > apart) publish(in_.header.read, in_.position);
    }
    if (done == 0 && peer_gone_) throw Error(Status::peer_lost, "the peer closed the connection");
    return done;
  }

  void publish(Position& position, std::uint64_t bytes) {
    position.bytes = bytes;
    // A full socket has woken the peer already.
    if (position.awaited != 0 && position.awaited.exchange(0) != 0) send_parcel(socket_.get(), 0);
  }

  Descriptor socket_;
  std::shared_ptr<Mapping> mapping_;
  Ring out_;
  Ring in_;
  MappedLoans loans_;
  RingBudget& budget_;
  bool reserved_ = false;
  bool peer_gone_ = false;
};

}  // namespace

Descriptor make_ring_file(std::size_t ring_bytes) { return make_shared_file(header_bytes + 2 * ring_bytes); }

std::unique_ptr<Pipe> make_pipe(Descriptor socket, const Descriptor& file, std::size_t ring_bytes, End end,
                                RingBudget& budget) {
  return std::make_unique<RingPipe>(std::move(socket), file, ring_bytes, end, budget);
}

}  // namespace kvferry::shm
