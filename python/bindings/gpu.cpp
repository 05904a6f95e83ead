// GPU memory, and sharing it between processes.
#include "gpu.hpp"

#include <fmt/core.h>

#include <array>

#include "kvferry/gpu.hpp"
#include "lifetime.hpp"
#include "module.hpp"

namespace kvferry::python {
namespace {

constexpr std::array<std::string_view, 3> kind_names{"fabric", "posix_descriptor", "legacy_ipc"};

using SocketValue = Typed<"int | socket.socket">;

HandleKind kind_of(nb::handle value) {
  const auto name = as<std::string_view>(value, "kind");
  const auto* const found = std::ranges::find(kind_names, name);
  if (found != kind_names.end()) return static_cast<HandleKind>(found - kind_names.begin());
  refuse(fmt::format("unknown kind '{}'; use fabric, posix_descriptor or legacy_ipc", printable(name)));
}

int descriptor_of(nb::handle socket) {
  const int descriptor = PyObject_AsFileDescriptor(socket.ptr());
  if (descriptor < 0) throw nb::python_error();
  return descriptor;
}

/// The driver's calls can wait for the GPU.
auto unlocked(auto call) {
  std::optional<decltype(call())> result;
  blocking(nullptr, [&] { result.emplace(call()); });
  return std::move(*result);
}

std::vector<HandleKind> kinds_of(const Tensor& tensor) {
  return unlocked([bytes = tensor.bytes()] { return handle_kinds(bytes); });
}

struct PyGpuExport {
  PyGpuExport(const TensorValue& value, const HandleKindName& name) : tensor(value, Use::write, "tensor") {
    const std::vector<HandleKind> kinds = name.is_none() ? kinds_of(tensor) : std::vector{kind_of(name)};
    if (kinds.empty()) throw Error(Status::unavailable, "this memory cannot be exported in any way");
    kind = kinds.front();
    offer = Owned<GpuExport>(unlocked([this, bytes = tensor.bytes()] {
                               return std::make_unique<GpuExport>(bytes, kind);
                             }).release());
  }

  Tensor tensor;
  HandleKind kind = HandleKind::fabric;
  Owned<GpuExport> offer;
};

TensorValue import_tensor(const nb::bytes& description, int device, const SocketValue& socket,
                          const ShapeValue& shape, const DTypeValue& dtype, double timeout) {
  const int descriptor = socket.is_none() ? -1 : descriptor_of(socket);
  const std::span bytes(static_cast<const std::byte*>(description.data()), description.size());
  const std::chrono::milliseconds limit = duration(timeout);
  const GpuMemory memory = unlocked([&] { return import_gpu_memory(device, bytes, descriptor, limit); });
  return make_tensor(exported(memory, device),
                     shape.is_none() ? std::nullopt : std::optional(shape_of(shape)), dtype);
}

void bind_export(nb::module_& module) {
  nb::class_<PyGpuExport>(module, "GpuExport",
                          "Offers a tensor's GPU memory to other processes, and keeps it alive.\n\n"
                          "They gain access to every chunk or cudaMalloc block that it touches, for good.")
      .def(nb::init<const TensorValue&, const HandleKindName&>(), "tensor"_a, "kind"_a = nb::none(),
           "By default it takes the furthest-reaching kind of handle.")
      .def_prop_ro(
          "kind", [](const PyGpuExport& self) { return name_of(self.kind); }, "The kind of handle.")
      .def(
          "description",
          [](const PyGpuExport& self) {
            const std::vector<std::byte> bytes = self.offer->description();
            return nb::bytes(bytes.data(), bytes.size());
          },
          "What `import_gpu_memory` takes. Send it only to those who may have the memory.")
      .def(
          "send_descriptors",
          [](const PyGpuExport& self, const SocketValue& socket, double timeout) {
            blocking(nullptr, [&self, descriptor = descriptor_of(socket), limit = duration(timeout)] {
              self.offer->send_descriptors(descriptor, limit);
            });
          },
          "socket"_a, "timeout"_a = 30.0,
          "Sends its descriptors, if it has any, to a process that is importing at the end of a Unix socket.")
      .def(
          "stale", [](const PyGpuExport& self) { return self.offer->stale(); },
          "Whether part of the memory was freed or remapped since.");
  module.def(
      "import_gpu_memory", &import_tensor, "description"_a, nb::kw_only(), "device"_a = 0,
      "socket"_a = nb::none(), "shape"_a = nb::none(), "dtype"_a = "uint8", "timeout"_a = 30.0,
      "Maps another process's export, flat unless `shape` is given. Only posix_descriptor needs `socket`.");
}

}  // namespace

HandleKindName name_of(HandleKind kind) { return text(kind_names.at(static_cast<std::size_t>(kind))); }

Exported exported(const GpuMemory& memory, std::optional<int> gpu) {
  return {memory.bytes(), std::make_shared<GpuMemory>(memory), gpu};
}

void bind_gpu(nb::module_& module) {
  module.def(
      "gpu_count", [] { return unlocked(gpu_count); },
      "How many GPUs this process sees. Raises UnavailableError for none.");
  module.def(
      "allocate_gpu_memory",
      [](const ShapeValue& lengths, const DTypeValue& dtype, int device,
         std::size_t chunk_bytes) -> TensorValue {
        const std::vector<std::size_t> shape = shape_of(lengths);
        const std::size_t size = bytes_in(shape, dtype);
        return make_tensor(
            exported(unlocked([&] { return allocate_gpu_memory(device, size, chunk_bytes); }), device), shape,
            dtype);
      },
      "shape"_a, "dtype"_a = "uint8", nb::kw_only(), "device"_a = 0, "chunk_bytes"_a = 0,
      "VMM memory, which other processes can map: a torch tensor for a torch dtype, else a DLPack object.\n\n"
      "It is unmapped with its last view, so GPU work on it must have ended by then.");
  module.def(
      "allocate_pinned_memory",
      [](const ShapeValue& lengths, const DTypeValue& dtype, int device) -> TensorValue {
        const std::vector<std::size_t> shape = shape_of(lengths);
        const std::size_t size = bytes_in(shape, dtype);
        return make_tensor(
            exported(unlocked([&] { return allocate_pinned_memory(device, size); }), std::nullopt), shape,
            dtype);
      },
      "shape"_a, "dtype"_a = "uint8", nb::kw_only(), "device"_a = 0,
      "Host memory that GPUs copy to and from at the full speed of the bus.");
  module.def(
      "copy_memory",
      [](const TensorValue& to, const TensorValue& from) {
        const Tensor target(to, Use::write, "to");
        const Tensor source(from, Use::read, "source");
        blocking(nullptr, [into = target.bytes(), bytes = source.bytes()] { copy_memory(into, bytes); });
      },
      "to"_a, "source"_a,
      "Copies bytes between contiguous tensors, in host or GPU memory. Your GPU work on them must have "
      "ended.");
  module.def(
      "handle_kinds", [](const TensorValue& value) -> Typed<"list[kvferry.HandleKind]"> {
        return list_of(kinds_of(Tensor(value, Use::read, "tensor")), name_of);
      },
      "tensor"_a, "The ways in which a tensor's GPU memory can be exported, the furthest-reaching first.");
  bind_export(module);
}

}  // namespace kvferry::python
