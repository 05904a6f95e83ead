// Plain values, between C++ and Python. Everything here needs the GIL.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/config.hpp"
#include "kvferry/outcome.hpp"

namespace kvferry::python {

namespace nb = nanobind;
using namespace nb::literals;

template <std::size_t size>
struct Literal {
  constexpr Literal(const char (&given)[size]) { std::copy_n(given, size, text); }
  char text[size]{};
};

/// Any object, which signatures and stubs show as `name`.
template <Literal name>
struct Typed : nb::object {
  static constexpr auto Name = nb::detail::const_name(name.text);
  static bool check_(nb::handle) { return true; }

  using nb::object::object;
  Typed(nb::object value) : nb::object(std::move(value)) {}
};

using Integers = Typed<"kvferry.Integers">;
using TransportName = Typed<"kvferry.Transport">;
using MaybeOutcome = Typed<"kvferry.Outcome | None">;
using Awaited = Typed<"collections.abc.Generator[typing.Any, None, None]">;
/// None waits for ever.
using Seconds = std::optional<double>;

nb::object import_from(const char* module, const char* name);

/// A name of the Python package, looked up once.
template <Literal name, Literal module = "kvferry._records">
nb::handle python_name() {
  static PyObject* cached = nullptr;  // A guarded static could deadlock with the GIL.
  if (cached == nullptr) cached = import_from(module.text, name.text).release().ptr();
  return cached;
}

nb::object make_record(nb::handle type, const nb::tuple& fields);
nb::tuple as_record(nb::handle type, nb::handle value);

/// One of the package's named tuples, from all of its fields.
template <Literal name>
nb::object record(auto&&... fields) {
  return make_record(python_name<name>(), nb::make_tuple(std::forward<decltype(fields)>(fields)...));
}

nb::list list_of(const auto& values, auto convert) {
  nb::list list;
  for (const auto& value : values) list.append(convert(value));
  return list;
}

/// Raises TypeError.
[[noreturn]] void wrong_type(std::string_view name, std::string_view wanted, nb::handle given);
/// Raises InvalidArgumentError.
[[noreturn]] void refuse(const std::string& reason);

template <class T>
T as(nb::handle value, std::string_view name) {
  T result{};
  if (!value.is_none() && nb::try_cast(value, result)) return result;
  if constexpr (std::is_pointer_v<T>) {
    wrong_type(name, nb::type_name(nb::type<std::remove_pointer_t<T>>()).c_str(), value);
  } else if constexpr (std::is_unsigned_v<T> && sizeof(T) > 1) {
    wrong_type(name, sizeof(T) == 4 ? "an int from 0 to 2**32 - 1" : "an int from 0 to 2**64 - 1", value);
  } else {
    wrong_type(name, nb::detail::make_caster<T>::Name.text, value);
  }
}

/// Reads one of the package's named tuples, or a plain tuple of its arguments, field by field.
class Fields {
 public:
  Fields(nb::handle type, nb::handle value) : type_(type), fields_(as_record(type, value)) {}

  nb::handle next() { return PyTuple_GET_ITEM(fields_.ptr(), next_++); }

  template <class T>
  T take() {
    const nb::handle value = next();
    T result{};
    if (!value.is_none() && nb::try_cast(value, result)) return result;
    return as<T>(value, last_name());
  }

  template <class T>
  std::optional<T> take_optional() {
    if (PyTuple_GET_ITEM(fields_.ptr(), next_) != Py_None) return take<T>();
    ++next_;
    return std::nullopt;
  }

 private:
  [[nodiscard]] std::string last_name() const;

  nb::handle type_;
  nb::tuple fields_;
  Py_ssize_t next_ = 0;
};

template <Literal name>
Fields fields_of(nb::handle value) {
  return {python_name<name>(), value};
}

/// For std::uint32_t and std::uint64_t.
template <class T>
std::vector<T> integers(nb::handle values, std::string_view name);

std::chrono::milliseconds duration(Seconds seconds);
Typed<"range"> range_of(std::uint64_t first, std::uint64_t end);
/// From any mapping, or None.
nb::dict dict_of(nb::handle mapping);
/// False for no outcome yet. Throws Error for a failure.
bool landed(const std::optional<Outcome>& outcome);

/// A handle of CUDA's or NCCL's, which Python passes as an integer.
template <class T>
T* pointer_at(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// A peer's text need not be UTF-8.
nb::str text(std::string_view bytes);
nb::object to_python(Transport transport);
nb::object to_python(const Outcome& outcome);
nb::object to_python(const std::optional<Outcome>& outcome);

/// Makes Error raise the exception of its status.
void translate_errors();

/// Makes a class with close() a context manager.
template <class T>
void def_close(auto& type, const char* doc) {
  type.def("close", &T::close, doc)
      .def(
          "__enter__", [](nb::pointer_and_handle<T> self) { return nb::borrow(self.h); },
          nb::sig("def __enter__(self) -> typing_extensions.Self"))
      .def(
          "__exit__", [](T& self, const nb::args&) { self.close(); },
          nb::sig("def __exit__(self, *exception: object) -> None"));
}

}  // namespace kvferry::python
