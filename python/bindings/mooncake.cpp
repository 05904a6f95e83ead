// The module kvferry.mooncake: Mooncake's TransferEngine, with its return codes, on an AddressEngine.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>

#include <vector>

#include "gil.hpp"
#include "kvferry/address_engine.hpp"
#include "kvferry/gpu.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace kvferry::python {
namespace {

using Way = AddressEngine::Way;
using Text = std::string_view;
using WithoutGil = nb::call_guard<NoGil>;

enum Code : std::int8_t { ok = 0, failed = -1, timed_out = -2, not_registered = -3, overlaps = -7 };

int code_of(const Outcome& outcome, Status special = Status::landed, Code code = ok) {
  if (outcome.landed()) return ok;
  return outcome.status == special ? code : failed;
}

/// Whole numbers: borrowed from a contiguous 64-bit array, or else copied from any sequence.
template <class T>
class Column {
 public:
  explicit Column(nb::handle given) {
    if (!PyList_CheckExact(given.ptr()) && nb::try_cast(given, array_, false)) {
      const auto kind = static_cast<nb::dlpack::dtype_code>(array_.dtype().code);
      if (array_.dtype().bits == 64 &&
          (kind == nb::dlpack::dtype_code::Int || kind == nb::dlpack::dtype_code::UInt)) {
        values_ = {static_cast<const T*>(array_.data()), array_.size()};
        return;
      }
    }
    append(given, true);
    values_ = copied_;
  }

  operator std::span<const T>() const { return values_; }

 private:
  void append(nb::handle given, bool may_nest) {
    const auto items = nb::steal(PySequence_Fast(given.ptr(), "expected a list or an array of integers"));
    if (!items.is_valid()) throw nb::python_error();
    if (may_nest) copied_.reserve(PySequence_Fast_GET_SIZE(items.ptr()));
    // The size is read afresh, because an item's __index__ may change the list.
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(items.ptr()); ++i) {
      PyObject* const item = PySequence_Fast_GET_ITEM(items.ptr(), i);
      if (PyLong_CheckExact(item)) {
        copied_.push_back(number(item));
      } else if (may_nest && std::is_signed_v<T> && PySequence_Check(item) != 0) {  // A row of fields.
        append(nb::borrow(item), false);
      } else {
        copied_.push_back(number(nb::steal(PyNumber_Index(nb::borrow(item).ptr())).ptr()));
      }
    }
  }

  static T number(PyObject* item) {
    if (item == nullptr) throw nb::python_error();
    const T value = std::is_signed_v<T> ? static_cast<T>(PyLong_AsLong(item))
                                        : static_cast<T>(PyLong_AsUnsignedLong(item));
    if (value == static_cast<T>(-1) && PyErr_Occurred() != nullptr) throw nb::python_error();
    return value;
  }

  nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu> array_;
  std::vector<T> copied_;
  std::span<const T> values_;
};

using Addresses = Column<std::uint64_t>;
using Signed = Column<std::int64_t>;

auto with_lists(nb::handle local, nb::handle remote, nb::handle lengths, auto use) {
  const Addresses columns[] = {Addresses(local), Addresses(remote), Addresses(lengths)};
  const NoGil unlocked;
  return use(AddressLists{columns[0], columns[1], columns[2]});
}

int transfer_one(AddressEngine& engine, Way way, Text peer, std::uint64_t local, std::uint64_t remote,
                 std::uint64_t length) {
  const NoGil unlocked;
  return code_of(engine.transfer(way, peer, AddressLists{{&local, 1}, {&remote, 1}, {&length, 1}}));
}

int transfer_lists(AddressEngine& engine, Way way, Text peer, nb::handle local, nb::handle remote,
                   nb::handle lengths) {
  return with_lists(local, remote, lengths,
                    [&](const AddressLists& lists) { return code_of(engine.transfer(way, peer, lists)); });
}

AddressEngine::Ticket start_lists(AddressEngine& engine, Way way, Text peer, nb::handle local,
                                  nb::handle remote, nb::handle lengths) {
  return with_lists(local, remote, lengths,
                    [&](const AddressLists& lists) { return engine.start(way, peer, lists); });
}

int transfer_pages(AddressEngine& engine, Way way, Text peer, nb::handle sources, nb::handle destinations,
                   nb::handle fields) {
  const Signed columns[] = {Signed(sources), Signed(destinations), Signed(fields)};
  const NoGil unlocked;
  return code_of(engine.transfer(way, peer, AddressPages{columns[0], columns[1], columns[2]}));
}

int register_ranges(AddressEngine& engine, std::span<const std::uint64_t> addresses,
                    std::span<const std::uint64_t> sizes) {
  const NoGil unlocked;
  return code_of(engine.register_ranges(addresses, sizes), Status::duplicate, overlaps);
}

int unregister_ranges(AddressEngine& engine, std::span<const std::uint64_t> addresses) {
  const NoGil unlocked;
  return code_of(engine.unregister_ranges(addresses), Status::out_of_bounds, not_registered);
}

std::span<std::byte> bytes_at(std::uint64_t address, std::size_t length) {
  if (address == 0 && length > 0) throw nb::value_error("the address is 0");
  return {reinterpret_cast<std::byte*>(address), length};  // NOLINT(performance-no-int-to-ptr)
}

void bind_set_up(nb::class_<AddressEngine>& type) {
  const auto open = [](AddressEngine& engine, Text host, Text metadata, Text /*protocol*/, Text devices) {
    return code_of(engine.open({host, metadata, devices}));
  };
  type.def(nb::init<>())
      .def("initialize", open, "local_hostname"_a, "metadata_server"_a, "protocol"_a, "device_name"_a)
      .def("get_rpc_port", &AddressEngine::port)
      .def("get_engine", [](AddressEngine&) { return nb::none(); })
      .def(
          "send_probe", [](AddressEngine& engine, Text peer) { return code_of(engine.probe(peer)); },
          "peer_server_name"_a, WithoutGil())
      .def("get_first_buffer_address", &AddressEngine::first_address, "segment_name"_a, WithoutGil());
}

void bind_memory(nb::class_<AddressEngine>& type) {
  const auto unregister_one = [](AddressEngine& engine, std::uint64_t address) {
    return unregister_ranges(engine, {&address, 1});
  };
  type.def(
          "register_memory",
          [](AddressEngine& engine, std::uint64_t address, std::uint64_t size, Text) {
            return register_ranges(engine, {&address, 1}, {&size, 1});
          },
          "buffer_addr"_a, "capacity"_a, "location"_a = "*")
      .def(
          "batch_register_memory",
          [](AddressEngine& engine, nb::handle addresses, nb::handle sizes, Text) {
            return register_ranges(engine, Addresses(addresses), Addresses(sizes));
          },
          "buffer_addresses"_a, "capacities"_a, "location"_a = "*")
      .def("unregister_memory", unregister_one, "buffer_addr"_a)
      .def(
          "batch_unregister_memory",
          [](AddressEngine& engine, nb::handle addresses) {
            return unregister_ranges(engine, Addresses(addresses));
          },
          "buffer_addresses"_a)
      .def("allocate_managed_buffer", &AddressEngine::allocate, "length"_a, WithoutGil())
      .def(
          "free_managed_buffer",
          [=](AddressEngine& engine, std::uint64_t address, std::uint64_t) {
            return unregister_one(engine, address);
          },
          "buffer_addr"_a, "length"_a)
      .def(
          "write_bytes_to_buffer",
          [](AddressEngine&, std::uint64_t address, const nb::bytes& data, std::size_t length) {
            if (length > data.size())
              return code_of(
                  AddressEngine::refuse("write_bytes_to_buffer", "the data is shorter than the length"));
            copy_memory(bytes_at(address, length), {static_cast<const std::byte*>(data.data()), length});
            return code_of({});
          },
          "dest_address"_a, "data"_a, "length"_a)
      .def(
          "read_bytes_from_buffer",
          [](AddressEngine&, std::uint64_t address, std::size_t length) {
            std::vector<std::byte> bytes(length);
            copy_memory(bytes, bytes_at(address, length));
            return nb::bytes(bytes.data(), length);
          },
          "source_address"_a, "length"_a);
}

void bind_way(nb::class_<AddressEngine>& type, Way way, const std::string& verb) {
  const auto bind_lists = [&](const std::string& name, auto call) {
    type.def(
        name.c_str(),
        [way, call](AddressEngine& engine, Text peer, nb::handle local, nb::handle remote, nb::handle lengths,
                    Text) { return call(engine, way, peer, local, remote, lengths); },
        "target_hostname"_a, "buffers"_a, "peer_buffer_addresses"_a, "lengths"_a, "transport_hint"_a = "");
  };
  for (const char* suffix : {"", "_arrays"}) {
    bind_lists("batch_transfer_sync_" + verb + suffix, transfer_lists);
    bind_lists("batch_transfer_async_" + verb + suffix, start_lists);
  }
  type.def(("transfer_sync_" + verb).c_str(),
           [way](AddressEngine& engine, Text peer, std::uint64_t local, std::uint64_t remote,
                 std::uint64_t length,
                 Text) { return transfer_one(engine, way, peer, local, remote, length); },
           "target_hostname"_a, "buffer"_a, "peer_buffer_address"_a, "length"_a, "transport_hint"_a = "")
      .def(("batch_transfer_sync_" + verb + "_pages").c_str(),
           [way](AddressEngine& engine, Text peer, nb::handle sources, nb::handle destinations,
                 nb::handle fields, std::size_t,
                 Text) { return transfer_pages(engine, way, peer, sources, destinations, fields); },
           "target_hostname"_a, "src_pages"_a, "dst_pages"_a, "fields"_a, "max_batch_size"_a = 0,
           "transport_hint"_a = "");
}

void bind_tickets(nb::class_<AddressEngine>& type) {
  type.def(
          "transfer_submit_write",
          [](AddressEngine& engine, Text peer, std::uint64_t local, std::uint64_t remote,
             std::uint64_t length,
             Text) { return engine.start(Way::write, peer, {{&local, 1}, {&remote, 1}, {&length, 1}}); },
          "target_hostname"_a, "buffer"_a, "peer_buffer_address"_a, "length"_a, "transport_hint"_a = "",
          WithoutGil())
      .def(
          "transfer_check_status",
          [](AddressEngine& engine, AddressEngine::Ticket ticket) {
            const std::optional<Outcome> outcome = engine.poll(ticket);
            if (!outcome) return 0;
            return outcome->landed() ? 1 : code_of(*outcome, Status::timed_out, timed_out);
          },
          "batch_id"_a)
      .def(
          "get_batch_transfer_status",
          [](AddressEngine& engine, nb::handle given) {
            const Addresses tickets(given);
            const NoGil unlocked;
            int code = ok;
            for (const std::uint64_t ticket : std::span<const std::uint64_t>(tickets))
              code = std::min(code, code_of(engine.wait(ticket)));
            return code;
          },
          "batch_ids"_a);
}

enum class Opcode : std::uint8_t { read, write };

}  // namespace
}  // namespace kvferry::python

NB_MODULE(mooncake, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace kvferry::python;
  module.doc() =
      "A drop-in for mooncake.engine. Failures are return values, and each is logged with its cause.";
  nb::set_leak_warnings(false);  // Frameworks keep their engine until the process ends.
  nb::enum_<Opcode>(module, "TransferOpcode", nb::is_arithmetic())
      .value("Read", Opcode::read)
      .value("Write", Opcode::write)
      .export_values();
  nb::class_<kvferry::AddressEngine> type(module, "TransferEngine", nb::dynamic_attr(),
                                          nb::is_weak_referenceable());
  bind_set_up(type);
  bind_memory(type);
  bind_way(type, Way::write, "write");
  bind_way(type, Way::read, "read");
  bind_tickets(type);
}
