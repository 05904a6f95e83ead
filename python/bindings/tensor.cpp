#include "tensor.hpp"

#include <fmt/core.h>

#include <array>

#include "lifetime.hpp"

namespace kvferry::python {
namespace {

using Code = nb::dlpack::dtype_code;

constexpr std::array<std::pair<DType, Code>, 11> dlpack_codes{{{DType::float32, Code::Float},
                                                               {DType::float16, Code::Float},
                                                               {DType::bfloat16, Code::Bfloat},
                                                               {DType::float64, Code::Float},
                                                               {DType::float8_e4m3fn, Code::Float8_E4M3FN},
                                                               {DType::float8_e5m2, Code::Float8_E5M2},
                                                               {DType::int8, Code::Int},
                                                               {DType::uint8, Code::UInt},
                                                               {DType::int16, Code::Int},
                                                               {DType::int32, Code::Int},
                                                               {DType::int64, Code::Int}}};

nb::dlpack::dtype to_dlpack(const std::pair<DType, Code>& entry) {
  return {static_cast<std::uint8_t>(entry.second), static_cast<std::uint8_t>(8 * size_of(entry.first)), 1};
}

// Never imports torch: whoever has one of its objects has done that.
bool is_torch_object(nb::handle value, std::string_view type_name) {
  for (const PyTypeObject* type = Py_TYPE(value.ptr()); type != nullptr; type = type->tp_base) {
    if (std::string_view(type->tp_name).starts_with(type_name)) return true;
  }
  return false;
}

bool is_torch_dtype(nb::handle value) { return is_torch_object(value, "torch.dtype"); }
bool is_name(nb::handle dtype) { return nb::isinstance<nb::str>(dtype); }

nb::object numpy_dtype(nb::handle value) {
  if (value.is_none()) wrong_type("dtype", "a dtype or its name", value);
  return python_name<"dtype", "numpy">()(value);
}

std::size_t item_size(nb::handle dtype) {
  if (is_name(dtype)) return size_of(dtype_of(dtype));
  const auto size =
      nb::cast<std::size_t>(nb::getattr(is_torch_dtype(dtype) ? dtype : numpy_dtype(dtype), "itemsize"));
  if (size == 0 || (!is_torch_dtype(dtype) && nb::cast<bool>(numpy_dtype(dtype).attr("hasobject"))))
    refuse(fmt::format("{} is not a dtype of plain numbers", nb::repr(dtype).c_str()));
  return size;
}

}  // namespace

// Tensor.__dlpack__ is slow Python code, which also waits on streams and refuses tensors that need gradients.
nb::object exportable(nb::handle value) {
  if (!is_torch_object(value, "torch._C.TensorBase") && !is_torch_object(value, "torch._C._TensorBase"))
    return nb::borrow(value);
  return python_name<"to_dlpack", "torch.utils.dlpack">()(value);
}

Tensor::Tensor(nb::handle value, Use use, const char* name) : name_(name) {
  const nb::object source = exportable(value);
  torch_ = !source.is(value);
  if (nb::ndarray<> writable; use == Use::write && nb::try_cast(source, writable, false)) {
    array_ = nb::ndarray<nb::ro>(writable);
  } else if (use == Use::write || !nb::try_cast(source, array_, false)) {
    wrong_type(name, use == Use::write ? "a writable tensor" : "a tensor", value);
  }
  if (!array_.is_valid()) wrong_type(name, "a tensor", value);
  const int device = array_.device_type();
  if (device != nb::device::cpu::value && device != nb::device::cuda::value &&
      device != nb::device::cuda_host::value && device != nb::device::cuda_managed::value) {
    throw Error(
        Status::unavailable,
        fmt::format("{} is on DLPack device type {}, and neither in host nor CUDA memory", name, device));
  }
}

std::uint64_t Tensor::stride(std::size_t axis) const {
  if (array_.stride(axis) >= 0) return array_.stride(axis) * element_size();
  if (length(axis) > 1) refuse(fmt::format("{} has a negative stride", name_));
  return 0;
}

Producer Tensor::producer() const {
  if (array_.device_type() != nb::device::cuda::value) return {};
  return {array_.device_id(), torch_};
}

std::span<std::byte> Tensor::extent() const {
  auto* const first = static_cast<std::byte*>(const_cast<void*>(array_.data()));
  std::size_t size = element_size();
  for (std::size_t axis = 0; axis < axes(); ++axis) {
    if (length(axis) == 0) return {};
    size += (length(axis) - 1) * stride(axis);
  }
  return {first, size};
}

std::span<std::byte> Tensor::bytes() const {
  const std::span<std::byte> all = extent();
  std::uint64_t step = element_size();
  for (std::size_t axis = axes(); axis-- > 0 && !all.empty(); step *= length(axis)) {
    if (length(axis) > 1 && stride(axis) != step) refuse(fmt::format("{} must be contiguous", name_));
  }
  return all;
}

DType Tensor::dtype(nb::handle instead) const {
  if (!instead.is_none()) {
    const DType named = dtype_of(instead);
    if (size_of(named) == element_size()) return named;
    refuse(fmt::format("{} has elements of {} bytes, which cannot be {}", name_, element_size(),
                       to_string(named)));
  }
  const auto found = std::ranges::find(dlpack_codes, array_.dtype(), to_dlpack);
  if (found != dlpack_codes.end()) return found->first;
  refuse(fmt::format("kvferry has no name for the dtype of {}; give one of {} bytes as dtype=", name_,
                     element_size()));
}

void Tensor::expect_axes(std::size_t count, std::string_view names) const {
  if (axes() != count) refuse(fmt::format("{} must have {} axes ({}), not {}", name_, count, names, axes()));
}

DType dtype_of(nb::handle value) {
  if (is_name(value)) return parse_dtype(as<std::string_view>(value, "dtype"));
  return parse_dtype(nb::str(is_torch_dtype(value) ? value : numpy_dtype(value)).c_str());
}

std::vector<std::size_t> shape_of(nb::handle value) {
  if (!nb::isinstance<nb::iterable>(value)) return {as<std::size_t>(value, "shape")};
  return integers<std::size_t>(value, "shape");
}

std::size_t bytes_in(const std::vector<std::size_t>& shape, nb::handle dtype) {
  constexpr std::size_t most_axes = 32;
  if (shape.size() > most_axes) refuse(fmt::format("a shape has at most {} axes", most_axes));
  std::size_t bytes = item_size(dtype);
  for (const std::size_t length : shape) {
    if (__builtin_mul_overflow(bytes, length, &bytes))
      throw Error(Status::too_large, "that shape has more than 2**64 bytes");
  }
  return bytes;
}

std::uint32_t narrowed(std::uint64_t count, std::string_view name) {
  if (std::in_range<std::uint32_t>(count)) return static_cast<std::uint32_t>(count);
  throw Error(Status::too_large, fmt::format("{} is {}, and must be below 2**32", name, count));
}

nb::object make_tensor(Exported memory, std::optional<std::vector<std::size_t>> shape, nb::handle dtype) {
  if (!shape) shape = {{memory.bytes.size() / item_size(dtype)}};
  const std::size_t size = bytes_in(*shape, dtype);
  if (size > memory.bytes.size())
    throw Error(Status::out_of_bounds,
                fmt::format("that shape takes {} of {} bytes", size, memory.bytes.size()));

  using Keeper = Owned<std::shared_ptr<void>>;
  const nb::capsule owner(new Keeper(new std::shared_ptr<void>(std::move(memory.owner))),
                          [](void* keeper) noexcept { delete static_cast<Keeper*>(keeper); });
  const auto view = [&](std::span<const std::size_t> lengths, DType type) {
    const auto code = to_dlpack(*std::ranges::find(dlpack_codes, type, &std::pair<DType, Code>::first));
    return nb::cast(nb::ndarray<nb::array_api>(
        memory.bytes.data(), lengths.size(), lengths.data(), owner, nullptr, code,
        memory.gpu ? nb::device::cuda::value : nb::device::cpu::value, memory.gpu.value_or(0)));
  };
  if (is_name(dtype)) return view(*shape, dtype_of(dtype));

  // As bytes first, because the frameworks know more dtypes than they take through DLPack.
  if (memory.gpu && !is_torch_dtype(dtype)) refuse("a NumPy array cannot be in GPU memory");
  const nb::handle convert =
      is_torch_dtype(dtype) ? python_name<"from_dlpack", "torch">() : python_name<"asarray", "numpy">();
  return convert(view({&size, 1}, DType::uint8))
      .attr("view")(dtype)
      .attr("reshape")(list_of(*shape, [](std::size_t length) { return length; }));
}

}  // namespace kvferry::python
