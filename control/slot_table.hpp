#pragma once

#include <array>
#include <functional>
#include <optional>
#include <queue>
#include <span>
#include <vector>

#include "kvferry/embedding.hpp"

namespace kvferry::control {

/// What each slot of a pool is being used for.
class SlotTable {
 public:
  enum class Use : std::uint8_t { free, receiving, awaiting_release, held };

  explicit SlotTable(std::uint32_t count);

  /// The lowest free slot, which becomes `receiving`.
  std::optional<SlotId> lease();
  void set(SlotId slot, Use use);
  /// Throws Error, and frees none, unless all are awaiting release.
  void release(std::span<const SlotId> slots);

  [[nodiscard]] std::vector<SlotId> awaiting_release() const;
  [[nodiscard]] SlotCounts counts() const { return {counts_[0], counts_[1], counts_[2], counts_[3]}; }

 private:
  std::vector<Use> uses_;
  std::array<std::uint32_t, 4> counts_{};
  std::priority_queue<SlotId, std::vector<SlotId>, std::greater<>> free_;
};

}  // namespace kvferry::control
