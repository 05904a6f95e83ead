// A bare shared ring: the source packs slots while the target scatters them.
#include <fcntl.h>
#include <sys/mman.h>

#include <array>
#include <atomic>

#include "kit/baseline.hpp"
#include "kit/memory.hpp"
#include "kit/system.hpp"

namespace kvferry::tools {
namespace {

constexpr std::uint64_t slot_count = 32;
constexpr std::uint64_t slot_bytes = 64 << 10;

struct Ring {
  alignas(128) std::atomic<std::uint64_t> filled;
  alignas(128) std::atomic<std::uint64_t> emptied;
  alignas(4096) std::array<std::array<std::byte, slot_bytes>, slot_count> slots;
};

class BareRing final : public Baseline {
 public:
  BareRing(const Scattered& pieces, const Deadline& deadline, std::uint64_t id, int create_flags)
      : pieces_(pieces), deadline_(deadline), name_(fmt::format("/kvferry-baseline-{:016x}", id)) {
    const Handle file(shm_open(name_.c_str(), O_RDWR | create_flags, 0600), "open the baseline's ring");
    if (create_flags == 0) shm_unlink(name_.c_str());  // Both sides have it now.
    if (ftruncate(file.get(), sizeof(Ring)) != 0) throw system_failure("size the baseline's ring");
    mapping_ = Mapping(sizeof(Ring), file.get());
    ring_ = reinterpret_cast<Ring*>(mapping_.bytes().data());
  }
  BareRing(const BareRing&) = delete;
  BareRing& operator=(const BareRing&) = delete;
  ~BareRing() override { shm_unlink(name_.c_str()); }

  [[nodiscard]] std::vector<std::string> methods() const override { return {"ring"}; }

  void write(std::size_t /*method*/) override {
    for (std::uint64_t position = 0; position < pieces_.bytes(); position += slot_bytes) {
      if (mine_ >= slot_count) await(ring_->emptied, mine_ - slot_count + 1);
      pieces_.pack(position, slot_for(position));
      ring_->filled.store(++mine_, std::memory_order_release);
    }
    await(ring_->emptied, mine_);
  }

  void take(std::size_t /*method*/) override {
    for (std::uint64_t position = 0; position < pieces_.bytes(); position += slot_bytes) {
      await(ring_->filled, mine_ + 1);
      pieces_.unpack(position, slot_for(position));
      ring_->emptied.store(++mine_, std::memory_order_release);
    }
  }

 private:
  [[nodiscard]] std::span<std::byte> slot_for(std::uint64_t position) const {
    return {ring_->slots[mine_ % slot_count].data(), std::min(slot_bytes, pieces_.bytes() - position)};
  }

  void await(const std::atomic<std::uint64_t>& counter, std::uint64_t wanted) {
    if (theirs_ >= wanted) return;
    spin_until(deadline_, [&] { return (theirs_ = counter.load(std::memory_order_acquire)) >= wanted; });
  }

  Scattered pieces_;
  Deadline deadline_;
  std::string name_;
  Mapping mapping_;
  Ring* ring_ = nullptr;
  std::uint64_t mine_ = 0;    // Slots that this side has finished.
  std::uint64_t theirs_ = 0;  // The other side's count, when last seen.
};

}  // namespace

BaselineOffer offer_ring(const Scattered& target, const Deadline& deadline) {
  const std::uint64_t id = random_id();
  return {std::make_unique<BareRing>(target, deadline, id, O_CREAT | O_EXCL), {"reply", {{"id", id}}}};
}

std::unique_ptr<Baseline> join_ring(const Scattered& source, const Deadline& deadline,
                                    const Message& invitation) {
  return std::make_unique<BareRing>(source, deadline, invitation.at("id"), 0);
}

}  // namespace kvferry::tools
