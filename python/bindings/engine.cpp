// The bootstrap server, the engine, its regions, and ready signals.
#include "engine.hpp"

#include <fmt/core.h>
#include <nanobind/stl/pair.h>

#include "kvferry/bootstrap.hpp"
#include "kvferry/gpu.hpp"
#include "module.hpp"
#include "one_sided.hpp"

namespace kvferry::python {
namespace {

class PyBootstrapServer {
 public:
  PyBootstrapServer(std::string listen, std::string advertise, bool embedded, std::string secret) {
    const BootstrapConfig config{std::move(listen), std::move(advertise), embedded, std::move(secret)};
    server_ = Owned<BootstrapServer>(new BootstrapServer(config));
    url = server_->url();
    port = server_->port();
  }

  void close() { server_.reset(); }

  std::string url;
  std::uint16_t port = 0;

 private:
  Owned<BootstrapServer> server_;
};

Deadlines deadlines_of(nb::handle value) {
  Deadlines deadlines;
  if (value.is_none()) return deadlines;
  Fields fields = fields_of<"Deadlines">(value);
  for (auto* deadline : {&deadlines.space, &deadlines.peer, &deadlines.transfer, &deadlines.connect,
                         &deadlines.silence, &deadlines.fence}) {
    if (const Seconds seconds = fields.take_optional<double>()) *deadline = duration(seconds);
  }
  return deadlines;
}

VerbsConfig verbs_of(nb::handle value) {
  VerbsConfig verbs;
  if (value.is_none()) return verbs;
  Fields fields = fields_of<"VerbsConfig">(value);
  const nb::handle devices = fields.next();
  if (nb::isinstance<nb::str>(devices)) wrong_type("VerbsConfig.devices", "a list of names", devices);
  for (const nb::handle device : devices) verbs.devices.push_back(as<std::string>(device, "a device"));
  verbs.gid_index = fields.take_optional<int>();
  for (int* setting : {&verbs.traffic_class, &verbs.service_level, &verbs.pkey_index, &verbs.queue_pairs,
                       &verbs.ack_timeout, &verbs.pack_threshold, &verbs.max_mtu}) {
    *setting = fields.take_optional<int>().value_or(*setting);
  }
  return verbs;
}

void make_engine(PyEngine* self, std::string listen,
                 std::optional<std::pair<std::uint16_t, std::uint16_t>> ports, std::string advertise,
                 std::string_view transport, const Typed<"kvferry.VerbsConfig">& verbs,
                 const Typed<"kvferry.Deadlines">& deadlines, std::uint64_t ring_budget, std::string secret) {
  new (self) PyEngine({.listen = std::move(listen),
                       .ports = ports ? std::optional(PortRange{ports->first, ports->second}) : std::nullopt,
                       .advertise = std::move(advertise),
                       .transport = parse_transport(transport),
                       .verbs = verbs_of(verbs),
                       .deadlines = deadlines_of(deadlines),
                       .ring_budget = ring_budget,
                       .secret = std::move(secret)});
}

PyRegion* register_tensor(PyEngine& self, const TensorValue& value, std::string name) {
  const Tensor tensor(value, Use::write, "tensor");
  return new PyRegion{self, self.add(self.register_bytes(tensor.bytes(), std::move(name)), tensor), value};
}

PyRegion* allocate(PyEngine& self, const ShapeValue& lengths, const DTypeValue& dtype, std::string name) {
  const std::vector<std::size_t> shape = shape_of(lengths);
  const std::size_t size = bytes_in(shape, dtype);
  Engine& engine = self.get();
  std::shared_ptr<void> mapping;
  Region region;
  blocking(nullptr, [&] { region = engine.allocate(size, std::move(name), mapping); });
  nb::object tensor = make_tensor({region.bytes(), mapping}, shape, dtype);
  const std::shared_ptr<Registration> registration = self.add(std::move(region), std::nullopt);
  registration->memory = std::move(mapping);
  return new PyRegion{self, registration, std::move(tensor)};
}

Typed<"list[kvferry.Notification]"> notifications(PyEngine& self, Seconds timeout) {
  Engine& engine = self.get();
  std::vector<Notification> taken;
  timed_wait(self.life, timeout, [&](auto limit) { return !(taken = engine.notifications(limit)).empty(); });
  return list_of(
      taken, [](const Notification& one) { return record<"Notification">(text(one.peer), text(one.text)); });
}

Typed<"list[kvferry.LinkInfo]"> links(const PyEngine& self) {
  return list_of(self.get().links(), [](const LinkInfo& link) {
    return record<"LinkInfo">(text(link.peer), to_python(link.transport), to_python(link.gpu_transport));
  });
}

Typed<"kvferry.EngineStats"> stats(const PyEngine& self) {
  const EngineStats all = self.get().stats();
  return record<"EngineStats">(all.bytes_written, all.bytes_read, all.refused_connections,
                               all.refused_transfers, all.fences, all.work_requests, all.doorbells,
                               all.completions, all.gpu_to_gpu_bytes);
}

void bind_bootstrap(nb::module_& module) {
  nb::class_<PyBootstrapServer> server(module, "BootstrapServer",
                                       "The HTTP server at which senders, receivers and groups meet.");
  server
      .def(nb::init<std::string, std::string, bool, std::string>(), "listen"_a = BootstrapConfig().listen,
           nb::kw_only(), "advertise"_a = "", "embedded"_a = false, "secret"_a = "",
           "Listens on HOST:PORT, where port 0 takes a free one.\n\n"
           "An `embedded` server belongs to one sending node, so warm handoffs use no HTTP.")
      .def_ro("url", &PyBootstrapServer::url, "Such as http://127.0.0.1:8998.")
      .def_ro("port", &PyBootstrapServer::port, "The port that it listens on.");
  def_close<PyBootstrapServer>(server, "Stops serving. Transfers under way do not need it.");
  module.def("bootstrap_token", &bootstrap_token, "secret"_a = "",
             "The bearer token of HTTP requests that change a server's state.");
}

void bind_region(nb::module_& module) {
  nb::class_<PyRegion> region(module, "Region",
                              "Memory that stays registered, and alive, until it or its engine is closed.");
  region
      .def_prop_ro(
          "tensor",
          [](const PyRegion& self) -> TensorValue {
            self.life.check();
            return self.tensor;
          },
          "What was registered or allocated.")
      .def_prop_ro(
          "id", [](const PyRegion& self) { return self.local().id; }, "As in a peer's RemoteRegion.")
      .def_prop_ro("size", [](const PyRegion& self) { return self.local().size; }, "In bytes.");
  def_close<PyRegion>(region,
                      "Returns once nothing will touch the memory again. Transfers that use it fail.");
}

}  // namespace

void bind_engine(nb::module_& module) {
  bind_bootstrap(module);
  bind_region(module);
  nb::class_<Ready>(module, "Ready", "Lets a chunk be sent early: nothing is read from it until this is set.")
      .def(nb::init<>(), "Starts unset.")
      .def("set", &Ready::set, "Call it after the last store to the source.")
      .def("is_set", &Ready::is_set, "Whether it has been set.");

  const EngineConfig defaults;
  nb::class_<PyEngine> engine(module, "Engine",
                              "One for each rank. It owns a port, a thread and the regions.");
  engine
      .def("__init__", &make_engine, "listen"_a = defaults.listen, nb::kw_only(), "ports"_a = nb::none(),
           "advertise"_a = "", "transport"_a = to_string(defaults.transport), "verbs"_a = nb::none(),
           "deadlines"_a = nb::none(), "ring_budget"_a = defaults.ring_budget, "secret"_a = "",
           "Listens on HOST or HOST:PORT. Port 0 takes a free one, from the first to the last of `ports`.\n\n"
           "`transport` is auto, verbs, tcp, shm or cuda. Without a `secret` it reads KVFERRY_SECRET,\n"
           "KVFERRY_SECRET_FILE or the user's own file.")
      .def_prop_ro(
          "address", [](const PyEngine& self) { return self.get().address(); },
          "HOST:PORT, as peers should dial it.")
      .def("register", &register_tensor, "tensor"_a, "name"_a = "",
           "Lets peers read and write a contiguous tensor, in host or GPU memory. They see the name.")
      .def("allocate", &allocate, "shape"_a, "dtype"_a = "uint8", "name"_a = "",
           "Zeroed, registered memory, which a peer on this host copies from directly.\n\n"
           "The region's `tensor` is torch's for a torch dtype, NumPy's for a NumPy dtype, and a DLPack "
           "object\n"
           "for a name. It stays valid after the region is closed.")
      .def(
          "peer",
          [](PyEngine& self, std::string_view address) { return PyPeer{self, self.get().peer(address)}; },
          "address"_a, "Another engine, by HOST:PORT. It connects on first use, and again after a failure.")
      .def("notifications", &notifications, "timeout"_a.none() = 0.0,
           "Takes those that have arrived, waiting up to `timeout` seconds for the first.")
      .def(
          "notifications_async",
          [](nb::pointer_and_handle<PyEngine> self, Seconds timeout)
              -> Typed<"collections.abc.Coroutine[typing.Any, None, list[kvferry.Notification]]"> {
            return awaited(self.h, "notifications", timeout);
          },
          "timeout"_a = nb::none(), "As `notifications`, to be awaited.")
      .def(
          "fileno", [](const PyEngine& self) { return self.get().notification_descriptor(); },
          "Readable while there are notifications. Poll it; do not read or close it.")
      .def(
          "ready_after_stream",
          [](const PyEngine& self, std::uintptr_t stream, int device) {
            return ready_after_stream(self.get(), device, pointer_at<CUstream_st>(stream));
          },
          "stream"_a, "device"_a = 0, "Set once the work that is now in a cudaStream_t has ended.")
      .def(
          "ready_after_event",
          [](PyEngine& self, std::uintptr_t event, int device, nb::object owner) {
            Engine& open = self.get();
            return ready_after_event(open, device, pointer_at<CUevent_st>(event),
                                     self.keep(std::move(owner)));
          },
          "event"_a, "device"_a = 0, "owner"_a = nb::none(),
          "Set once a cudaEvent_t has completed. Until then it must not be recorded again, and `owner` is "
          "kept\n"
          "alive.")
      .def("links", &links, "The open links, and the transport of each.")
      .def("stats", &stats, "Totals since the engine started.");
  def_close<PyEngine>(engine, "Ends every transfer and room as cancelled, and closes the regions.");
}

}  // namespace kvferry::python
