#pragma once

#include "kvferry/embedding.hpp"
#include "rooms.hpp"

namespace kvferry::python {

class PyEmbeddingReceiver : public PyReceiver {
 public:
  PyEmbeddingReceiver(PyEngine& owner, const TensorValue& slots, const TensorValue& deepstack_slots,
                      bool require_deepstack, const DTypeValue& dtype, std::uint32_t tp_size,
                      std::uint32_t tp_rank, bool shard, std::string model);

  void close();

  EmbeddingReceiverConfig config;
  nb::object pool;
  nb::object deepstack_pool;
};

/// Leaves out the transport.
LandedItem landed_item_of(nb::handle value);
Typed<"kvferry.Settled"> settled_record(const Settled& settled);

}  // namespace kvferry::python
