#pragma once

#include "kvferry/kv.hpp"
#include "rooms.hpp"

namespace kvferry::python {

using LayoutValue = Typed<"kvferry.KvLayout">;
using RequestValue = Typed<"kvferry.KvRequest">;
using LayersValue = Typed<"int | range">;

struct BoundLayout {
  KvLayout layout;
  Producer producer{};
};

/// Reads a layout from its tensors' shapes and strides, and registers them for as long as `holds` lives.
BoundLayout bind_layout(PyEngine& engine, nb::handle value, Use use, Holds& holds);

class PyKvReceiver : public PyReceiver {
 public:
  PyKvReceiver(PyEngine& owner, const LayoutValue& value);
};

/// From one layer, a range, or None.
std::optional<LayerRange> layers_of(nb::handle value);
KvRequest request_of(nb::handle value);
RequestValue request_record(const KvRequest& request);
Typed<"kvferry.KvSettled"> settled_record(const KvSettled& settled);

}  // namespace kvferry::python
