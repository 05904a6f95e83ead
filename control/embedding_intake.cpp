#include "control/embedding_intake.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "control/embedding_plan.hpp"
#include "control/terms.hpp"

namespace kvferry::control {
namespace {

constexpr std::uint64_t max_slots = 1 << 24;

std::uint32_t slots_in(std::string_view name, const SlotPool& pool) {
  const std::uint64_t count = pool.slot_bytes == 0 ? 0 : pool.region.size / pool.slot_bytes;
  if (count > 0 && count <= max_slots) return static_cast<std::uint32_t>(count);
  throw Error(Status::invalid_argument,
              fmt::format("the {} has {} slots of {} bytes in its {} bytes; it needs 1 to {}", name, count,
                          pool.slot_bytes, pool.region.size, max_slots));
}

std::uint32_t checked_slot_count(const EmbeddingReceiverConfig& config) {
  const auto refuse = [](const std::string& why) { return Error(Status::invalid_argument, why); };
  shard_of(0, config.tp_size, config.tp_rank);
  if (config.hidden == 0) throw refuse("hidden must be positive");
  const std::uint32_t count = slots_in("pool", config.pool);
  if (!config.deepstack_pool) {
    if (config.deepstack_levels > 0U) throw refuse("deepstack_levels needs a deepstack pool");
  } else if (config.deepstack_pool->region.id == config.pool.region.id) {
    throw refuse("the pool and the deepstack pool must be different regions");
  } else if (const std::uint32_t other = slots_in("deepstack pool", *config.deepstack_pool); other < count) {
    throw refuse(fmt::format("the deepstack pool has {} slots, fewer than the pool's {}", other, count));
  }
  return count;
}

Extent extent_of(const SlotPool& pool, SlotId slot) {
  return {pool.region.id, slot * pool.slot_bytes, (slot + std::uint64_t{1}) * pool.slot_bytes};
}

}  // namespace

EmbeddingIntake::EmbeddingIntake(EmbeddingReceiverConfig config, const Deadlines& deadlines, Actions& actions,
                                 NewWindows new_windows)
    : Intake(RequestBook::Ending::with_items, deadlines, actions, std::move(new_windows)),
      config_(std::move(config)),
      slots_(checked_slot_count(config_)) {}

void EmbeddingIntake::stage(RequestId request, std::span<const EmbeddingItem> items, Clock::time_point now) {
  if (items.size() > max_open_rooms - std::min(max_open_rooms, items_.size()) ||
      requests_.size() >= max_open_rooms) {
    throw Error(Status::too_large, fmt::format("a receiver holds at most {} staged items", max_open_rooms));
  }
  book_.stage(request, items.size());
  const WindowId first_window = new_windows_(items.size());
  requests_.emplace(request, Windows{first_window, items.size()});
  news_ = news_ || items.empty();
  std::optional<Outcome> too_large;
  for (std::size_t position = 0; position < items.size(); ++position) {
    const EmbeddingItem& item = items[position];
    const Shard shard =
        config_.shard ? shard_of(item.rows, config_.tp_size, config_.tp_rank) : Shard{0, item.rows};
    const LandedItem facts{.request = request,
                           .index = item.index,
                           .room = item.room,
                           .row_start = shard.start,
                           .row_count = shard.count,
                           .rows = item.rows,
                           .sharded = config_.shard && config_.tp_size > 1};
    const WindowId window = first_window + position;
    items_.emplace(window, Item{facts, position});
    rooms_.open(window, item.room, item.bootstrap, now);
    if (!too_large) too_large = misfit(facts);
    if (shard.count == 0) {
      grant(window, facts, now);
    } else {
      awaiting_slot_.push_back(window);
    }
  }
  if (too_large) fail(request, *too_large, now);
  lease(now);
}

// Judged by the largest shard, so that every rank gives the same reason.
std::optional<Outcome> EmbeddingIntake::misfit(const LandedItem& item) const {
  const std::uint64_t rows = config_.shard ? shard_of(item.rows, config_.tp_size, 0).count : item.rows;
  const auto check = [&](std::string_view what, std::uint32_t levels,
                         const SlotPool& pool) -> std::optional<Outcome> {
    const std::uint64_t bytes = tensor_bytes(rows, config_.hidden, config_.dtype, levels);
    if (bytes <= pool.slot_bytes) return std::nullopt;
    return Outcome{Status::too_large, fmt::format("room {}: {} {} of {} bytes do not fit a slot of {} bytes",
                                                  item.room, rows, what, bytes, pool.slot_bytes)};
  };
  std::optional<Outcome> outcome = check("rows", 1, config_.pool);
  if (outcome || !config_.deepstack_pool) return outcome;
  return check("deepstack rows", config_.deepstack_levels.value_or(0), *config_.deepstack_pool);
}

// Strictly in staging order. Ranks that gave their last slots to different items would wait for each other.
void EmbeddingIntake::lease(Clock::time_point now) {
  for (; !awaiting_slot_.empty(); awaiting_slot_.pop_front()) {
    const auto found = items_.find(awaiting_slot_.front());
    if (found == items_.end() || found->second.ended) continue;
    LandedItem& item = found->second.facts;
    item.slot = slots_.lease();
    if (!item.slot) return;
    grant(found->first, item, now);
  }
}

void EmbeddingIntake::grant(WindowId window, const LandedItem& item, Clock::time_point now) {
  EmbeddingTerms terms{.model = config_.model,
                       .rows = item.rows,
                       .hidden = config_.hidden,
                       .dtype = config_.dtype,
                       .levels = config_.deepstack_levels.value_or(0),
                       .any_levels = config_.deepstack_pool && !config_.deepstack_levels,

                       .shard = config_.shard};
  std::vector<Extent> extents;
  if (item.slot) {
    terms.slot = extent_of(config_.pool, *item.slot);
    terms.slot.end = terms.slot.begin + tensor_bytes(item.row_count, config_.hidden, config_.dtype);
    extents.push_back(terms.slot);
    if (config_.deepstack_pool)
      extents.push_back(terms.deepstack_slot = extent_of(*config_.deepstack_pool, *item.slot));
  }
  rooms_.grant(window, {std::move(extents), encode_terms(terms)}, now);
}

std::vector<Leg> EmbeddingIntake::legs(WindowId window, SenderSizes senders, Clock::time_point /*now*/) {
  check_same("pp_size", senders.pp_size, 1U);
  if (config_.tp_size % senders.tp_size != 0) {
    throw Error(Status::mismatch,
                fmt::format("tp_size differs: the receiver's {} is not a multiple of the sender's {}",
                            config_.tp_size, senders.tp_size));
  }
  const std::uint32_t each = config_.tp_size / senders.tp_size;
  const std::uint32_t sender = config_.tp_rank / each;
  return {{window, sender, config_.tp_rank, {sender * each, each, config_.tp_size}}};
}

void EmbeddingIntake::on_chunk(WindowId window, const Mark& mark, std::uint64_t bytes) {
  if (!mark.last) return;
  const std::string& note = mark.note;
  LandedItem& item = items_.at(window).facts;
  std::from_chars(note.data(), note.data() + note.size(), item.deepstack_levels);
  const std::uint32_t levels =
      config_.deepstack_pool ? config_.deepstack_levels.value_or(item.deepstack_levels) : 0;
  const std::uint64_t main = tensor_bytes(item.row_count, config_.hidden, config_.dtype);
  const std::uint64_t deepstack = tensor_bytes(item.row_count, config_.hidden, config_.dtype, levels);
  if (levels != item.deepstack_levels || bytes < main || bytes - main != deepstack) {
    throw Error(Status::mismatch,
                fmt::format("the sender wrote {} bytes, not {} and {} of deepstack", bytes, main, deepstack));
  }
}

void EmbeddingIntake::on_ended(WindowId window, const Outcome& outcome, Transport transport,
                               Clock::time_point now) {
  Item& item = items_.at(window);
  item.ended = true;
  item.landed = outcome.landed();
  item.facts.transport = transport;
  news_ = true;
  if (item.landed) return book_.on_landed(item.facts.request, item.position);
  if (item.facts.slot) slots_.set(*item.facts.slot, SlotTable::Use::held);
  fail(item.facts.request, outcome, now, rooms_.was_told(window));
}

void EmbeddingIntake::on_left(WindowId window, bool safe, Clock::time_point now) {
  const auto found = items_.find(window);
  if (found->second.landed) return;
  const std::optional<SlotId> slot = found->second.facts.slot;
  items_.erase(found);
  if (!slot || !safe) return;
  slots_.set(*slot, SlotTable::Use::free);
  news_ = true;
  lease(now);
}

// From the last, so that a slot that one frees is not leased to the next.
void EmbeddingIntake::stop_rooms(RequestId request, const Outcome& outcome, Clock::time_point now) {
  Windows windows = requests_.at(request);
  while (windows.count > 0) rooms_.fail(windows.first + --windows.count, outcome, now);
}

void EmbeddingIntake::discard(Windows windows) {
  for (WindowId window = windows.first; window < windows.first + windows.count; ++window) {
    const auto found = items_.find(window);
    if (found == items_.end() || !found->second.landed) continue;
    if (const auto slot = found->second.facts.slot) slots_.set(*slot, SlotTable::Use::free);
    items_.erase(found);
  }
}

Settled EmbeddingIntake::settle(const Poll& agreed, Clock::time_point now) {
  Settled settled;
  for (RequestBook::Settlement& settlement : settle_book(agreed, now)) {
    const Windows windows = requests_.at(settlement.request);
    for (std::size_t position = settlement.first_item; position < settlement.end_item; ++position) {
      const LandedItem& item =
          settled.items.emplace_back(items_.extract(windows.first + position).mapped().facts);
      if (item.slot) slots_.set(*item.slot, SlotTable::Use::awaiting_release);
    }
    if (!settlement.ending) continue;
    if (!settlement.ending->landed()) discard(windows);
    requests_.erase(settlement.request);
    if (settlement.failed_here) settled.failed_here.push_back(settlement.request);
    settled.ended.push_back({settlement.request, std::move(*settlement.ending)});
  }
  lease(now);
  return settled;
}

void EmbeddingIntake::release(std::span<const SlotId> slots, Clock::time_point now) {
  slots_.release(slots);
  lease(now);
}

}  // namespace kvferry::control
