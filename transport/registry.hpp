// Which memory may be touched, and by whom: an engine's regions and windows.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "kvferry/outcome.hpp"
#include "kvferry/region.hpp"
#include "transport/cuda/pending.hpp"
#include "transport/cursor.hpp"
#include "transport/extent.hpp"
#include "transport/region_id.hpp"

namespace kvferry {

namespace cuda {
class Resident;
}

/// A region's keys for each port of the fabric. Destroying them ends the NICs' access.
struct FabricKeys {
  FabricKeys() = default;
  FabricKeys(const FabricKeys&) = delete;
  FabricKeys& operator=(const FabricKeys&) = delete;
  virtual ~FabricKeys() = default;

  std::vector<std::uint32_t> local;
  std::vector<std::uint32_t> remote;
};

struct RegionRecord {
  RegionId id = 0;
  std::span<std::byte> bytes{};
  std::string name{};
  int shared_file = -1;                      ///< What a peer on this host maps, if the memory was allocated.
  std::unique_ptr<FabricKeys> keys{};        ///< Null without a fabric, or without GPUDirect.
  std::shared_ptr<cuda::Resident> device{};  ///< Null for host memory.
};

class Registry;

/// Permission for one side of one batch to touch memory, until a region or the window that it uses closes.
class Access {
 public:
  /// Checks `pieces`, which must outlive this, against the regions and the window, and that GPU memory is
  /// mapped as it was. Throws Error.
  Access(Registry& registry, const Pieces& pieces, WindowId window = no_window, LinkId link = 0);
  Access(const Access&) = delete;
  Access& operator=(const Access&) = delete;
  /// Waits for launched(), so whoever must not block keeps the access until that is over.
  ~Access();

  /// Hold the result while touching the memory or region(), for a short slice, and call nothing that can
  /// close a window or a region meanwhile. It is false once the permission is gone.
  [[nodiscard]] std::unique_lock<std::mutex> enter();
  /// The same, but it throws revoked_outcome() instead of being false.
  [[nodiscard]] std::unique_lock<std::mutex> enter_or_throw();
  /// Ends the permission, and waits for a slice under way. Kernels that were launched run on.
  void revoke();
  [[nodiscard]] bool revoked() const { return revoked_; }
  /// How a transfer ends when its access was revoked.
  [[nodiscard]] static Outcome revoked_outcome();

  /// A peer is about to read the memory in place. Revoking, or destruction, turns `claim` from `offer` to 0,
  /// which tells that peer that what it read no longer counts. Call it while entered.
  void lend(std::shared_ptr<std::atomic<std::uint64_t>> claim, std::uint64_t offer);

  /// A NIC is going to use the memory, also between slices, until this is destroyed.
  void pin() { pinned_ = true; }

  /// As `queue.run(pending, start)`, for work on this memory. Call it while entered.
  void launch(cuda::Pending& pending, auto& queue, auto start) {
    try {
      queue.run(pending, start);
    } catch (const Error&) {
      launched_.add(pending);
      throw;
    }
    launched_.add(pending);
  }
  /// Whether all of that work has ended. Call it while not entered. Throws Error if the GPU has faulted.
  [[nodiscard]] bool settled();
  /// All of that work. Call it while not entered.
  [[nodiscard]] cuda::Pending launched();

  /// Whether any of it is GPU memory, which the CPU cannot touch.
  [[nodiscard]] bool on_device() const { return on_device_; }
  [[nodiscard]] std::span<const std::uint64_t> bases() const { return bases_; }
  [[nodiscard]] const Pieces& pieces() const { return pieces_; }
  [[nodiscard]] std::uint64_t bytes() const { return measure_.bytes; }
  [[nodiscard]] std::uint64_t piece_count() const { return measure_.pieces; }
  [[nodiscard]] Cursor cursor() const { return {pieces_, bases_}; }
  [[nodiscard]] const RegionRecord& region(std::size_t field) const { return *regions_[field]; }

 private:
  friend class Registry;
  void withdraw();
  [[nodiscard]] bool uses(RegionId region) const;

  Registry& registry_;
  const Pieces& pieces_;
  const WindowId window_;
  const Measure measure_;
  std::vector<std::uint64_t> bases_;
  std::vector<const RegionRecord*> regions_;
  std::size_t place_ = 0;  // In the registry's list.
  bool on_device_ = false;

  std::mutex slice_;
  cuda::Pending launched_;
  std::atomic<bool> revoked_ = false;
  std::atomic<bool> pinned_ = false;
  std::shared_ptr<std::atomic<std::uint64_t>> claim_;
  std::uint64_t offer_ = 0;
};

/// A region as a peer needs to know it.
struct RegionFacts {
  RegionId id = 0;
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  std::string name{};
  std::vector<std::uint32_t> keys{};  ///< Remote keys, by port.

  static auto members(auto& self) { return std::tie(self.id, self.address, self.size, self.name, self.keys); }
};

class Registry {
 public:
  using Removed = std::unordered_map<RegionId, RegionRecord>::node_type;

  Registry();

  /// Gives the record its id.
  RegionId add(RegionRecord record);
  /// Revokes every access to the region, and waits for their kernels. A NIC may use it for as long as the
  /// record lives.
  Removed remove(RegionId region);
  /// Waits until no pinned access to a removed region is left. False at the deadline.
  bool wait_until_unpinned(RegionId region, Clock::time_point deadline);
  /// Those of `regions` that exist, or all of them for an empty list. Oldest first.
  [[nodiscard]] std::vector<RegionFacts> describe(std::span<const RegionId> regions) const;

  /// The first of `count` consecutive ones.
  [[nodiscard]] WindowId new_window_ids(std::size_t count) { return last_window_.fetch_add(count) + 1; }
  /// Lets bytes from `link` land within `extents`.
  void open_window(WindowId window, LinkId link, std::vector<Extent> extents);
  /// Waits for copies under way; later bytes are discarded. A NIC's own writes are not stopped by this.
  /// Gives the kernels that may still write there.
  cuda::Pending close_window(WindowId window);

 private:
  friend class Access;

  struct Window {
    LinkId link;
    std::vector<Extent> extents;
  };

  void admit(Access& access, LinkId link);
  void dismiss(Access& access);
  /// With the mutex held. Gives their kernels.
  cuda::Pending revoke_if(auto chosen);

  mutable std::mutex mutex_;
  RegionId last_region_;
  std::atomic<WindowId> last_window_ = no_window;
  std::unordered_map<RegionId, RegionRecord> regions_;
  std::unordered_map<WindowId, Window> windows_;
  std::vector<Access*> accesses_;
  std::condition_variable unpinned_;
};

}  // namespace kvferry
