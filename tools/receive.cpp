#include <memory>

#include "commands.hpp"
#include "kit/item.hpp"
#include "kit/memory.hpp"
#include "kit/message.hpp"
#include "kit/options.hpp"
#include "kit/report.hpp"
#include "kit/system.hpp"
#include "kvferry/kvferry.hpp"

namespace kvferry::tools {
namespace {

constexpr std::uint32_t max_tp_size = 4096;
constexpr std::uint32_t unannounced_levels = 4;

struct ReceiveOptions {
  RunOptions run{};
  RoomOptions meeting{};
  Shape shape{};
  std::uint32_t tp_size = 1;
  std::uint32_t tp_rank = 0;
  std::optional<std::uint32_t> levels;
  std::string out;

  [[nodiscard]] std::uint32_t level_capacity() const { return levels.value_or(unannounced_levels); }
};

// Each rank is a command of its own, so it settles on its own poll.
LandedItem receive_item(EmbeddingReceiver& receiver, const EmbeddingItem& item, const Interrupts& interrupts,
                        const Deadline& deadline) {
  const std::string doing = fmt::format("receiving room {}", item.room);
  receiver.stage(0, {&item, 1});
  for (;;) {
    const Settled settled = receiver.settle(receiver.poll());
    for (const EndedRequest& ended : settled.ended) require_landed(ended.outcome);
    if (!settled.items.empty()) return settled.items.front();
    if (const auto stop = interrupts.await(receiver.descriptor(), deadline.with_grace(), doing)) {
      throw Error(*stop);
    }
  }
}

// The engine is gone before the file is written, so nothing can still touch the slots.
LandedItem receive_into(const ReceiveOptions& options, std::span<std::byte> slot,
                        std::span<std::byte> deep_slot, const Deadline& deadline) {
  const Interrupts interrupts;
  Engine engine(engine_config(options.run, deadline));
  const Region pool = engine.register_memory(slot.data(), slot.size());
  EmbeddingReceiverConfig config{.pool = {pool, pool.size()},
                                 .hidden = options.shape.hidden,
                                 .dtype = options.shape.dtype,
                                 .tp_size = options.tp_size,
                                 .tp_rank = options.tp_rank,
                                 .model = options.meeting.model};
  Region deep_pool;
  if (!deep_slot.empty()) {
    deep_pool = engine.register_memory(deep_slot.data(), deep_slot.size());
    config.deepstack_pool = SlotPool{deep_pool, deep_pool.size()};
    config.deepstack_levels = options.levels;
  }
  EmbeddingReceiver receiver(engine, config);
  const EmbeddingItem item{0, options.meeting.bootstrap, options.meeting.room, options.shape.rows};
  return receive_item(receiver, item, interrupts, deadline);
}

void run(const ReceiveOptions& options) {
  const Deadline deadline(options.run.timeout);
  if (options.tp_rank >= options.tp_size) {
    throw bad_input("--tp-rank {} must be below --tp-size {}", options.tp_rank, options.tp_size);
  }
  const Shape& shape = options.shape;
  // Every rank's slot must hold the largest shard, which is the first.
  const std::uint64_t slot_rows = shard_of(shape.rows, options.tp_size, 0).count;
  require_memory("this rank's rows", {slot_rows, shape.row_bytes(), 1 + options.levels.value_or(0)});
  const SafetensorsWriter out(options.out);

  const std::uint64_t slot_bytes = slot_rows * shape.row_bytes();
  const Mapping memory(slot_bytes * (1 + options.level_capacity()));
  const std::span<std::byte> slot = memory.bytes().first(slot_bytes);
  const std::span<std::byte> deep_slot = memory.bytes().subspan(slot_bytes);
  const LandedItem item = receive_into(options, slot, deep_slot, deadline);

  const std::uint64_t bytes = item.row_count * shape.row_bytes();
  const std::uint64_t levels = item.deepstack_levels;
  std::map<std::string, Tensor> tensors;
  tensors[embeddings_tensor] = {shape.dtype, {item.row_count, shape.hidden}, slot.first(bytes)};
  if (levels > 0) {
    tensors[deepstack_tensor] = {
        shape.dtype, {item.row_count, shape.hidden * levels}, deep_slot.first(bytes * levels)};
  }
  out.write(tensors);

  print({{{"room", "room", item.room},
          {"row_start", "first row", item.row_start},
          {"row_count", "rows", item.row_count},
          {"deepstack_levels", "deepstack levels", levels},
          {"bytes", "received", Bytes{bytes * (1 + levels)}},
          {"transport", "transport", std::string(to_string(item.transport))},
          {"out", "written to", options.out}}},
        options.run.json);
}

}  // namespace

Command receive_command() {
  const auto options = std::make_shared<ReceiveOptions>();
  const Flags own = {
      required({"--out", "FILE", "The safetensors file to write; untouched on failure", into(options->out)}),
      {"--tp-size", "N", "How many ranks share the rows", into(options->tp_size, between(1U, max_tp_size)),
       "1"},
      {"--tp-rank", "K", "Which of them this is", into(options->tp_rank, between(0U, max_tp_size - 1)), "0"},
      {"--deepstack-levels", "N",
       fmt::format("Demand exactly N levels, 0 for none (default: what comes, up to {})", unannounced_levels),
       into(options->levels, between(0U, max_deepstack_levels))},
  };
  const Flags item = joined(room_flags(options->meeting), shape_flags(options->shape, std::nullopt));
  return {
      .name = "receive",
      .summary = "Receive one rank's share of a room's rows into a file",
      .details =
          "With --tp-size N, run it once for each rank: no rows move until all N have asked.\n\n"
          "Example: kvferry receive --bootstrap http://127.0.0.1:8998 --room 1 \\\n"
          "           --rows 257 --hidden 384 --dtype bf16 --out rows.safetensors",
      .flags = joined(joined(item, own), run_flags(options->run, "120")),
      .run = [options](const Given&) { run(*options); },
  };
}

}  // namespace kvferry::tools
