// One batch on its way over one link.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/outcome.hpp"
#include "transport/event.hpp"
#include "transport/registry.hpp"

namespace kvferry {

/// Counts up on each side of a link.
using TransferId = std::uint64_t;

enum class Direction : std::uint8_t { write, read };

enum class Path : std::uint8_t {
  any,
  staged,  ///< Through a pipe, because there is GPU memory that neither a NIC nor a mapping reaches.
  pulled,  ///< The target's GPU has the source mapped.
};

struct TransferSpec {
  Direction direction = Direction::write;
  const Pieces* local = nullptr;
  const Pieces* remote = nullptr;
  std::shared_ptr<const void> owner{};  ///< Keeps the two alive, unless the caller does until `done`.
  Mark mark{};
  TransferId answers = 0;  ///< The peer's read that this write serves, if any. Then `remote` is empty.
  Whereabouts reader{};    ///< Of that read's destination.
  /// Passing it kills the link. Rooms keep their own deadlines, and stop single transfers instead.
  Clock::time_point deadline = Clock::time_point::max();
  /// Called exactly once, on any thread, possibly before submit() returns.
  std::function<void(Outcome)> done{};
};

/// The link holds it until the outcome is known, and a lane for as long as it or a device may touch the local
/// memory. The last to let go reports the outcome, so nobody may do that while holding a mutex.
class Transfer {
 public:
  /// Throws Error if the local side is out of bounds, and then leaves `given` as it was.
  Transfer(Registry& registry, TransferSpec& given) : local_(std::in_place, registry, *given.local) {
    spec = std::move(given);
  }
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() {
    local_.reset();
    if (spec.done) spec.done(std::move(outcome));
  }

  /// Revoked when the transfer is stopped. A lane then starts nothing more for it.
  Access& local() { return *local_; }

  TransferSpec spec;
  TransferId id = 0;
  Outcome outcome;  ///< The link's to set.
  /// For a direct lane: the address and key of the peer's region, for each field. Bounds are checked.
  std::vector<std::uint64_t> remote_bases;
  std::vector<std::uint32_t> remote_keys;
  std::array<TransferId, 2> halves{};     ///< The transfers that it was split into, if any. They end with it.
  std::atomic<bool> packed_read = false;  ///< The peer was asked to pack it, and may still decline.
  std::atomic<bool> checked = false;      ///< The peer has looked at its side, and would take it.
  Path path = Path::any;

 private:
  std::optional<Access> local_;
};

}  // namespace kvferry
