#include "embedding.hpp"

#include <fmt/core.h>
#include <nanobind/stl/vector.h>

#include "module.hpp"

namespace kvferry::python {
namespace {

using ItemValue = Typed<"kvferry.LandedItem">;

/// How many times wider than `hidden` a deepstack tensor's last axis is.
std::uint32_t levels_in(const Tensor& deepstack, std::uint32_t hidden, DType dtype, nb::handle given_dtype) {
  const std::uint64_t width = deepstack.length(deepstack.axes() - 1);
  if (hidden == 0 || width % hidden != 0)
    refuse(fmt::format("deepstack rows of {} elements are not a multiple of hidden, {}", width, hidden));
  if (deepstack.dtype(given_dtype) != dtype)
    refuse(fmt::format("deepstack rows must be {}, like the others", to_string(dtype)));
  return narrowed(width / hidden, "the number of deepstack levels");
}

class PyEmbeddingSender : public PySender {
 public:
  PyEmbeddingSender(PyEngine& owner, std::string bootstrap, std::string node, std::uint32_t tp_size,
                    std::uint32_t tp_rank, std::uint32_t dp_size, std::uint32_t dp_rank, std::string model)
      : PySender(owner) {
    open<EmbeddingSender>(SenderConfig{std::move(bootstrap), std::move(node), tp_size, tp_rank, dp_size,
                                       dp_rank, std::move(model)});
  }

  void send(RoomId room, const TensorValue& value, const TensorValue& deepstack, const DTypeValue& dtype,
            const Ready* ready) {
    life.check();
    const Tensor rows(value, Use::read, "rows");
    rows.expect_axes(2, "rows, hidden");
    EmbeddingChunk chunk{.room = room,
                         .rows = rows.length(0),
                         .hidden = narrowed(rows.length(1), "hidden"),
                         .dtype = rows.dtype(dtype)};
    Holds sources;
    const Place place = engine->place(rows, rows.bytes(), sources);
    chunk.source = place.region;
    chunk.offset = place.offset;
    Producer producer = rows.producer();
    if (!deepstack.is_none()) {
      const Tensor deep(deepstack, Use::read, "deepstack");
      deep.expect_axes(2, "rows, hidden x levels");
      if (deep.length(0) != chunk.rows)
        refuse(fmt::format("there are {} rows, but {} deepstack rows", chunk.rows, deep.length(0)));
      const std::uint32_t levels = levels_in(deep, chunk.hidden, chunk.dtype, dtype);
      const Place deep_place = engine->place(deep, deep.bytes(), sources);
      chunk.deepstack = {deep_place.region, deep_place.offset, levels};
      if (!producer.gpu) producer = deep.producer();
    }
    chunk.ready = engine->ready_for(producer, ready);
    get<EmbeddingSender>().send(chunk);
    hold_for(room, sources);
  }
};

SlotPool slots_in(PyEmbeddingReceiver& receiver, const Tensor& pool) {
  return {receiver.engine->whole_region(pool, receiver.holds),
          pool.length(1) * pool.length(2) * pool.element_size()};
}

void stage(const PyEmbeddingReceiver& self, RequestId request,
           const Typed<"collections.abc.Iterable[kvferry.EmbeddingItem | tuple[str, int, int]]">& values) {
  std::vector<EmbeddingItem> items;
  for (const nb::handle value : values) {
    Fields fields = fields_of<"EmbeddingItem">(value);
    EmbeddingItem item{.bootstrap = fields.take<std::string>(),
                       .room = fields.take<RoomId>(),
                       .rows = fields.take<std::uint64_t>()};
    item.index = fields.take_optional<std::uint32_t>().value_or(items.size());
    items.push_back(std::move(item));
  }
  self.get<EmbeddingReceiver>().stage(request, items);
}

void release(const PyEmbeddingReceiver& self, const nb::args& values) {
  std::vector<SlotId> slots;
  for (const nb::handle value : values) {
    const auto slot = PyTuple_Check(value.ptr()) ? landed_item_of(value).slot : as<SlotId>(value, "a slot");
    if (slot) slots.push_back(*slot);
  }
  self.get<EmbeddingReceiver>().release(slots);
}

TensorValue rows_of(const PyEmbeddingReceiver& self, const ItemValue& value) {
  self.life.check();
  const LandedItem item = landed_item_of(value);
  return nb::object(self.pool[nb::make_tuple(item.slot.value_or(0), nb::slice(item.row_count))]);
}

TensorValue deepstack_of(const PyEmbeddingReceiver& self, const ItemValue& value) {
  self.life.check();
  const LandedItem item = landed_item_of(value);
  if (item.deepstack_levels == 0) return nb::none();
  const std::uint64_t width = std::uint64_t{self.config.hidden} * item.deepstack_levels;
  const nb::object slot = self.deepstack_pool[item.slot.value_or(0)].attr("reshape")(-1);
  return slot[nb::slice(item.row_count * width)].attr("reshape")(item.row_count, width);
}

void bind_receiver(nb::module_& module) {
  using Self = PyEmbeddingReceiver;
  nb::class_<Self, PyReceiver> receiver(module, "EmbeddingReceiver", "A prefill rank's end.");
  receiver
      .def(nb::init<PyEngine&, const TensorValue&, const TensorValue&, bool, const DTypeValue&, std::uint32_t,
                    std::uint32_t, bool, std::string>(),
           "engine"_a, "pool"_a, nb::kw_only(), "deepstack_pool"_a = nb::none(), "require_deepstack"_a = true,
           "dtype"_a = nb::none(), "tp_size"_a = 1, "tp_rank"_a = 0, "shard"_a = true, "model"_a = "",
           "`pool` is a contiguous tensor of (slots, rows, hidden), where a slot holds an item's largest "
           "shard.\n\n"
           "`deepstack_pool` is (slots, rows, hidden x levels); without `require_deepstack`, items may have "
           "fewer\n"
           "levels or none. `dtype` replaces the pools' own. Without `shard`, every rank gets all rows.")
      .def("stage", &stage, "request"_a, "items"_a,
           "Asks for items that succeed or fail together. Every rank stages the same, in the same order.")
      .def(
          "settle",
          [](const Self& self, const PyPoll* agreed) {
            return settled_record(self.get<EmbeddingReceiver>().settle(self.agreement(agreed)));
          },
          "agreed"_a = nb::none(),
          "Hands out items and ends requests, by the ranks' reduced poll. A lone rank needs none.")
      .def("rows", &rows_of, "item"_a, "A view of this rank's rows of an item, valid until it is released.")
      .def("deepstack", &deepstack_of, "item"_a, "Likewise its deepstack rows, or None if it has none.")
      .def("release", &release, nb::sig("def release(self, *items: kvferry.LandedItem | int) -> None"),
           "Returns the slots of items, or slots by number. Your GPU work on them must have ended.")
      .def(
          "awaiting_release",
          [](const Self& self) { return self.get<EmbeddingReceiver>().awaiting_release(); },
          "The slots that were handed out and not yet released.")
      .def(
          "slots", [](const Self& self) -> Typed<"kvferry.SlotCounts"> {
            const SlotCounts counts = self.get<EmbeddingReceiver>().slots();
            return record<"SlotCounts">(counts.free, counts.receiving, counts.awaiting_release, counts.held);
          },
          "How many slots are in each state.");
  def_close<Self>(receiver,
                  "Cancels its requests, waits until nothing can write the pools, and lets go of them.");
}

}  // namespace

PyEmbeddingReceiver::PyEmbeddingReceiver(PyEngine& owner, const TensorValue& slots,
                                         const TensorValue& deepstack_slots, bool require_deepstack,
                                         const DTypeValue& dtype, std::uint32_t tp_size,
                                         std::uint32_t tp_rank, bool shard, std::string model)
    : PyReceiver(owner),
      config{.tp_size = tp_size, .tp_rank = tp_rank, .shard = shard, .model = std::move(model)},
      pool(slots),
      deepstack_pool(deepstack_slots) {
  alone_ = tp_size == 1;
  const Tensor rows(slots, Use::write, "pool");
  rows.expect_axes(3, "slots, rows, hidden");
  config.hidden = narrowed(rows.length(2), "hidden");
  config.dtype = rows.dtype(dtype);
  config.pool = slots_in(*this, rows);
  if (!deepstack_slots.is_none()) {
    const Tensor deep(deepstack_slots, Use::write, "deepstack_pool");
    deep.expect_axes(3, "slots, rows, hidden x levels");
    const std::uint32_t levels = levels_in(deep, config.hidden, config.dtype, dtype);
    if (require_deepstack) config.deepstack_levels = levels;
    config.deepstack_pool = slots_in(*this, deep);
  }
  open<EmbeddingReceiver>(config);
}

void PyEmbeddingReceiver::close() {
  PyReceiver::close();
  std::exchange(pool, nb::none());
  std::exchange(deepstack_pool, nb::none());
}

LandedItem landed_item_of(nb::handle value) {
  Fields fields = fields_of<"LandedItem">(value);
  return {fields.take<RequestId>(),       fields.take<std::uint32_t>(), fields.take<RoomId>(),
          fields.take_optional<SlotId>(), fields.take<std::uint64_t>(), fields.take<std::uint64_t>(),
          fields.take<std::uint64_t>(),   fields.take<bool>(),          fields.take<std::uint32_t>()};
}

Typed<"kvferry.Settled"> settled_record(const Settled& settled) {
  const auto item = [](const LandedItem& one) {
    return record<"LandedItem">(one.request, one.index, one.room, one.slot, one.row_start, one.row_count,
                                one.rows, one.sharded, one.deepstack_levels, to_python(one.transport));
  };
  const auto ended = [](const EndedRequest& one) {
    return record<"EndedRequest">(one.request, to_python(one.outcome));
  };
  return record<"Settled">(list_of(settled.items, item), list_of(settled.ended, ended));
}

void bind_embedding(nb::module_& module) {
  module.def(
      "shard_of",
      [](std::uint64_t rows, std::uint32_t tp_size, std::uint32_t tp_rank) {
        const Shard shard = shard_of(rows, tp_size, tp_rank);
        return range_of(shard.start, shard.start + shard.count);
      },
      "rows"_a, "tp_size"_a, "tp_rank"_a, "The rows that one rank takes. Rank 0's shard is the largest.");

  nb::class_<PyEmbeddingSender, PySender>(
      module, "EmbeddingSender",
      "An encode rank's end. Every rank begins each room and sends the whole item.")
      .def(nb::init<PyEngine&, std::string, std::string, std::uint32_t, std::uint32_t, std::uint32_t,
                    std::uint32_t, std::string>(),
           "engine"_a, "bootstrap"_a, nb::kw_only(), "node"_a = "", "tp_size"_a = 1, "tp_rank"_a = 0,
           "dp_size"_a = 1, "dp_rank"_a = 0, "model"_a = "",
           "`bootstrap` is the server's URL; it need not be up yet. `model` must equal the receiver's.")
      .def(
          "send", &PyEmbeddingSender::send, "room"_a, "rows"_a, nb::kw_only(), "deepstack"_a = nb::none(),
          "dtype"_a = nb::none(), "ready"_a = nb::none(),
          "Hands over a contiguous tensor of (rows, hidden). It is kept alive, and must not change, until\n"
          "`concluded` reports the room.\n\n"
          "`deepstack` is (rows, hidden x levels). `dtype` replaces the tensors' own. Nothing is read until\n"
          "`ready` is set or, for a CUDA tensor without one, until the current stream's work so far has "
          "ended.");
  bind_receiver(module);
}

}  // namespace kvferry::python
