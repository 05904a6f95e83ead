// Tensors in and out, through DLPack and never by copy. Everything here needs the GIL.
#pragma once

#include <nanobind/ndarray.h>

#include <memory>
#include <span>

#include "kvferry/dtype.hpp"
#include "values.hpp"

namespace kvferry::python {

using TensorValue = Typed<"kvferry.Tensor">;
using DTypeValue = Typed<"kvferry.DType">;
using ShapeValue = Typed<"kvferry.Shape">;

enum class Use : std::uint8_t { read, write };

/// Where a tensor's contents are produced.
struct Producer {
  std::optional<int> gpu{};
  bool torch = false;
};

/// Keeps a caller's tensor alive.
class Tensor {
 public:
  /// `name` is for messages, and must outlive the tensor.
  Tensor(nb::handle value, Use use, const char* name);

  [[nodiscard]] std::size_t axes() const { return array_.ndim(); }
  [[nodiscard]] std::uint64_t length(std::size_t axis) const { return array_.shape(axis); }
  /// In bytes.
  [[nodiscard]] std::uint64_t stride(std::size_t axis) const;
  [[nodiscard]] std::size_t element_size() const { return array_.itemsize(); }
  [[nodiscard]] Producer producer() const;

  /// From its first element to its last, with any gaps.
  [[nodiscard]] std::span<std::byte> extent() const;
  /// Throws Error unless it is contiguous.
  [[nodiscard]] std::span<std::byte> bytes() const;
  /// Its own, unless `instead` names another of that size.
  [[nodiscard]] DType dtype(nb::handle instead) const;
  /// Throws Error unless it has that many axes.
  void expect_axes(std::size_t count, std::string_view names) const;

 private:
  nb::ndarray<nb::ro> array_;
  const char* name_;
  bool torch_;
};

/// A DLPack capsule for a torch tensor, and otherwise `value` itself.
nb::object exportable(nb::handle value);

DType dtype_of(nb::handle value);
std::vector<std::size_t> shape_of(nb::handle value);
std::size_t bytes_in(const std::vector<std::size_t>& shape, nb::handle dtype);
std::uint32_t narrowed(std::uint64_t count, std::string_view name);

/// Memory of ours, which `owner` keeps mapped.
struct Exported {
  std::span<std::byte> bytes;
  std::shared_ptr<void> owner;
  std::optional<int> gpu{};
};

/// A torch tensor for a torch dtype, a NumPy array for a NumPy dtype, and a DLPack object for a name. Without
/// a shape it is flat.
nb::object make_tensor(Exported memory, std::optional<std::vector<std::size_t>> shape, nb::handle dtype);

}  // namespace kvferry::python
