#include "kv.hpp"

#include <nanobind/stl/vector.h>

#include "module.hpp"

namespace kvferry::python {
namespace {

using PagesValue = Typed<"kvferry.Pages | kvferry.Integers">;

/// Gives the list, and the value's `extras`.
std::pair<PageList, nb::handle> page_list_of(nb::handle value) {
  if (!PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(python_name<"Pages">().ptr())))
    return {{integers<std::uint32_t>(value, "pages")}, nb::none()};
  Fields fields = fields_of<"Pages">(value);
  PageList list{integers<std::uint32_t>(fields.next(), "pages"), fields.take<std::uint64_t>(),
                fields.take_optional<std::uint64_t>()};
  return {std::move(list), fields.next()};
}

KvPages pages_of(nb::handle value) {
  auto [cache, extras] = page_list_of(value);
  KvPages pages{std::move(cache)};
  if (extras.is_none()) return pages;
  for (const auto& [name, extra] : dict_of(extras)) {
    auto [list, nested] = page_list_of(extra);
    if (!nested.is_none()) refuse("an extra part's pages cannot have extras of their own");
    pages.extras.push_back({as<std::string>(name, "a part's name"), std::move(list)});
  }
  return pages;
}

nb::object pages_record(const PageList& list, nb::handle extras) {
  return record<"Pages">(list.pages, list.first_token, list.end_token, extras);
}

class PyKvSender : public PySender {
 public:
  PyKvSender(PyEngine& owner, std::string bootstrap, const LayoutValue& value, std::string node,
             std::uint32_t dp_size, std::uint32_t dp_rank)
      : PySender(owner) {
    BoundLayout bound = bind_layout(owner, value, Use::read, holds);
    producer_ = bound.producer;
    open<KvSender>(
        KvSenderConfig{std::move(bootstrap), std::move(node), dp_size, dp_rank, std::move(bound.layout)});
  }

  void send(RoomId room, const PagesValue& pages, const LayersValue& layers, bool last,
            const Ready* ready) const {
    life.check();
    get<KvSender>().send(
        {room, pages_of(pages), layers_of(layers), last, engine->ready_for(producer_, ready)});
  }

 private:
  Producer producer_;
};

}  // namespace

PyKvReceiver::PyKvReceiver(PyEngine& owner, const LayoutValue& value) : PyReceiver(owner) {
  const KvLayout layout = bind_layout(owner, value, Use::write, holds).layout;
  alone_ = layout.tp_size == 1;
  open<KvReceiver>(layout);
}

std::optional<LayerRange> layers_of(nb::handle value) {
  if (value.is_none()) return std::nullopt;
  if (!PyRange_Check(value.ptr())) {
    const auto layer = as<std::uint32_t>(value, "layers, unless it is a range,");
    return LayerRange{layer, narrowed(std::uint64_t{layer} + 1, "the end of the layers")};
  }
  if (as<int>(value.attr("step"), "the step of layers") != 1)
    refuse("a range of layers must have a step of 1");
  return LayerRange{as<std::uint32_t>(value.attr("start"), "the start of layers"),
                    as<std::uint32_t>(value.attr("stop"), "the end of layers")};
}

KvRequest request_of(nb::handle value) {
  Fields fields = fields_of<"KvRequest">(value);
  KvRequest request{fields.take<std::string>(), fields.take<RoomId>(), fields.take<std::uint64_t>()};
  if (const nb::handle pages = fields.next(); !pages.is_none()) request.pages = pages_of(pages);
  return request;
}

RequestValue request_record(const KvRequest& request) {
  const nb::dict extras;
  for (const ExtraPages& extra : request.pages->extras)
    extras[text(extra.part)] = pages_record(extra.list, nb::none());
  return record<"KvRequest">(request.bootstrap, request.room, request.tokens,
                             pages_record(request.pages->cache, extras));
}

Typed<"kvferry.KvSettled"> settled_record(const KvSettled& settled) {
  const auto landed = [](const LandedLayers& one) {
    return record<"LandedLayers">(one.request, range_of(one.layers.first, one.layers.end));
  };
  const auto ended = [](const EndedKvRequest& one) {
    return record<"EndedKvRequest">(one.request, to_python(one.outcome), to_python(one.transport),
                                    one.pages_held);
  };
  return record<"KvSettled">(list_of(settled.landed, landed), list_of(settled.ended, ended));
}

void bind_kv(nb::module_& module) {
  module.def(
      "heads_of",
      [](std::uint32_t heads, std::uint32_t tp_size, std::uint32_t tp_rank) {
        const HeadRange held = heads_of(heads, tp_size, tp_rank);
        return range_of(held.first, held.first + held.count);
      },
      "heads"_a, "tp_size"_a, "tp_rank"_a, "The KV heads that one rank holds.");

  nb::class_<PyKvSender, PySender>(
      module, "KvSender", "A prefill rank's end. Every rank begins each room and sends its own chunks.")
      .def(nb::init<PyEngine&, std::string, const LayoutValue&, std::string, std::uint32_t, std::uint32_t>(),
           "engine"_a, "bootstrap"_a, "layout"_a, nb::kw_only(), "node"_a = "", "dp_size"_a = 1,
           "dp_rank"_a = 0,
           "`bootstrap` is the server's URL; it need not be up yet. The layout's tensors stay alive until "
           "`close`.")
      .def("send", &PyKvSender::send, "room"_a, "pages"_a, nb::kw_only(), "layers"_a = nb::none(),
           "last"_a = true, "ready"_a = nb::none(),
           "Hands over pages of some layers, or of all. They must not change until `concluded` reports the "
           "room.\n\n"
           "`last` says that this rank has now handed over everything. Nothing is read until `ready` is set "
           "or,\n"
           "for a CUDA cache without one, until the current stream's work so far has ended.");

  using Self = PyKvReceiver;
  nb::class_<Self, PyReceiver>(
      module, "KvReceiver", "A decode rank's end. A request's pages are yours again once `settle` ends it.")
      .def(nb::init<PyEngine&, const LayoutValue&>(), "engine"_a, "layout"_a,
           "The layout's tensors stay alive until `close`.")
      .def(
          "stage",
          [](const Self& self, RequestId id, const RequestValue& request) {
            self.get<KvReceiver>().stage(id, request_of(request));
          },
          "id"_a, "request"_a, "Asks for a request's pages. Every rank stages the same, in the same order.")
      .def(
          "grant",
          [](const Self& self, RequestId id, const PagesValue& pages) {
            self.get<KvReceiver>().grant(id, pages_of(pages));
          },
          "id"_a, "pages"_a, "Gives its pages to a request that was staged without.")
      .def(
          "settle",
          [](const Self& self, const PyPoll* agreed) {
            return settled_record(self.get<KvReceiver>().settle(self.agreement(agreed)));
          },
          "agreed"_a = nb::none(),
          "Reports landed layers and ends requests, by the TP ranks' reduced poll. A lone rank needs none.");
}

}  // namespace kvferry::python
