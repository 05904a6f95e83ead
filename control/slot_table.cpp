#include "control/slot_table.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace kvferry::control {

SlotTable::SlotTable(std::uint32_t count) : uses_(count, Use::free), counts_{count} {
  for (SlotId slot = 0; slot < count; ++slot) free_.push(slot);
}

std::optional<SlotId> SlotTable::lease() {
  if (free_.empty()) return std::nullopt;
  const SlotId slot = free_.top();
  free_.pop();
  set(slot, Use::receiving);
  return slot;
}

void SlotTable::set(SlotId slot, Use use) {
  --counts_.at(static_cast<std::size_t>(std::exchange(uses_[slot], use)));
  ++counts_.at(static_cast<std::size_t>(use));
  if (use == Use::free) free_.push(slot);
}

void SlotTable::release(std::span<const SlotId> slots) {
  std::vector<SlotId> sorted(slots.begin(), slots.end());
  std::ranges::sort(sorted);
  for (std::size_t i = 0; i < sorted.size(); ++i) {
    const SlotId slot = sorted[i];
    if (slot >= uses_.size() || uses_[slot] != Use::awaiting_release || (i > 0 && slot == sorted[i - 1])) {
      throw Error(Status::invalid_argument,
                  fmt::format("slot {} is not handed out, or is named twice", slot));
    }
  }
  for (const SlotId slot : slots) set(slot, Use::free);
}

std::vector<SlotId> SlotTable::awaiting_release() const {
  std::vector<SlotId> slots;
  for (SlotId slot = 0; slots.size() < counts().awaiting_release; ++slot) {
    if (uses_[slot] == Use::awaiting_release) slots.push_back(slot);
  }
  return slots;
}

}  // namespace kvferry::control
