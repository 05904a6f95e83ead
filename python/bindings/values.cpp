#include "values.hpp"

#include <fmt/core.h>
#include <nanobind/ndarray.h>

#include <cmath>
#include <cstring>
#include <utility>

#include "tensor.hpp"

namespace kvferry::python {
namespace {

template <class T>
T in_range(auto value, std::string_view name) {
  if (!std::in_range<T>(value))
    refuse(fmt::format("{} has {}, which is not from 0 to {}", name, value, std::numeric_limits<T>::max()));
  return static_cast<T>(value);
}

template <class T, class Element>
bool read_array(const nb::ndarray<nb::ro>& array, std::vector<T>& out, std::string_view name) {
  if (array.dtype() != nb::dtype<Element>()) return false;
  out.resize(array.shape(0));
  const auto* next = static_cast<const std::byte*>(array.data());
  const std::int64_t stride = array.stride(0) * std::int64_t{sizeof(Element)};
  for (T& number : out) {
    Element element{};
    std::memcpy(&element, next, sizeof element);
    number = in_range<T>(+element, name);
    next += stride;
  }
  return true;
}

template <class T, class... Elements>
std::vector<T> from_array(nb::handle values, const nb::ndarray<nb::ro>& array, std::string_view name) {
  std::vector<T> out;
  const int device = array.device_type();
  if (array.ndim() == 1 && (device == nb::device::cpu::value || device == nb::device::cuda_host::value) &&
      (array.size() == 0 || (read_array<T, Elements>(array, out, name) || ...))) {
    return out;
  }
  wrong_type(name, "a one-dimensional array of integers in host memory", values);
}

template <class T>
T from_number(nb::handle item, std::string_view name) {
  // Converting anything else runs Python code, which may drop the list's reference.
  if (!PyLong_CheckExact(item.ptr())) return as<T>(nb::borrow(item), name);
  const unsigned long number = PyLong_AsUnsignedLong(item.ptr());
  if (number != ~0UL || PyErr_Occurred() == nullptr) return in_range<T>(number, name);
  PyErr_Clear();
  refuse(fmt::format("{} has {}, which is out of range", name, nb::repr(item).c_str()));
}

}  // namespace

nb::object import_from(const char* module, const char* name) {
  return nb::module_::import_(module).attr(name);
}

// A named tuple's own constructor is Python code, and several times slower.
nb::object make_record(nb::handle type, const nb::tuple& fields) {
  PyObject* made =
      PyTuple_Type.tp_new(reinterpret_cast<PyTypeObject*>(type.ptr()), nb::make_tuple(fields).ptr(), nullptr);
  if (made == nullptr) throw nb::python_error();
  return nb::steal(made);
}

nb::tuple as_record(nb::handle type, nb::handle value) {
  if (PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr())))
    return nb::borrow<nb::tuple>(value);
  if (PyTuple_CheckExact(value.ptr())) return nb::borrow<nb::tuple>(type(*value));
  wrong_type("the argument", fmt::format("a kvferry.{}", nb::str(type.attr("__name__")).c_str()), value);
}

std::string Fields::last_name() const {
  return fmt::format("{}.{}", nb::str(type_.attr("__name__")).c_str(),
                     nb::str(type_.attr("_fields")[next_ - 1]).c_str());
}

void wrong_type(std::string_view name, std::string_view wanted, nb::handle given) {
  const bool short_enough = given.is_none() || PyLong_Check(given.ptr()) || PyFloat_Check(given.ptr());
  const nb::str shown = short_enough ? nb::repr(given) : nb::inst_name(given);
  throw nb::type_error(fmt::format("{} must be {}, not {}", name, wanted, shown.c_str()).c_str());
}

void refuse(const std::string& reason) { throw Error(Status::invalid_argument, reason); }

template <class T>
std::vector<T> integers(nb::handle values, std::string_view name) {
  if (PyList_Check(values.ptr()) || PyTuple_Check(values.ptr())) {
    std::vector<T> out;
    out.reserve(PySequence_Fast_GET_SIZE(values.ptr()));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(values.ptr()); ++i)
      out.push_back(from_number<T>(PySequence_Fast_GET_ITEM(values.ptr(), i), name));
    return out;
  }
  if (nb::ndarray<nb::ro> array; nb::try_cast(exportable(values), array, false)) {
    return from_array<T, std::int64_t, std::int32_t, std::uint64_t, std::uint32_t, std::int16_t,
                      std::uint16_t, std::int8_t, std::uint8_t>(values, array, name);
  }
  if (!nb::isinstance<nb::iterable>(values)) wrong_type(name, "a list or an array of integers", values);
  return integers<T>(nb::list(values), name);
}

template std::vector<std::uint32_t> integers(nb::handle, std::string_view);
template std::vector<std::uint64_t> integers(nb::handle, std::string_view);

std::chrono::milliseconds duration(Seconds seconds) {
  constexpr double for_ever = 1e9;
  if (std::isnan(seconds.value_or(0)) || seconds.value_or(0) < 0)
    refuse(fmt::format("{} is not a number of seconds", *seconds));
  return std::chrono::ceil<std::chrono::milliseconds>(
      std::chrono::duration<double>(std::min(seconds.value_or(for_ever), for_ever)));
}

Typed<"range"> range_of(std::uint64_t first, std::uint64_t end) {
  return nb::handle(reinterpret_cast<PyObject*>(&PyRange_Type))(first, end);
}

nb::dict dict_of(nb::handle mapping) {
  nb::dict copy;
  if (!mapping.is_none()) copy.update(mapping);
  return copy;
}

bool landed(const std::optional<Outcome>& outcome) {
  if (outcome && !outcome->landed()) throw Error(*outcome);
  return outcome.has_value();
}

nb::str text(std::string_view bytes) {
  PyObject* decoded =
      PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "backslashreplace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

nb::object to_python(Transport transport) { return text(to_string(transport)); }

nb::object to_python(const Outcome& outcome) {
  const nb::handle statuses = python_name<"STATUSES", "kvferry._errors">();
  return make_record(python_name<"Outcome">(),
                     nb::make_tuple(statuses[static_cast<int>(outcome.status)], text(outcome.reason)));
}

nb::object to_python(const std::optional<Outcome>& outcome) {
  return outcome ? to_python(*outcome) : nb::none();
}

void translate_errors() {
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* types) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Error& error) {
          const nb::object type = nb::handle(static_cast<PyObject*>(types))[text(to_string(error.status()))];
          PyErr_SetObject(type.ptr(), text(error.what()).ptr());
        }
      },
      python_name<"ERROR_TYPES", "kvferry._errors">().ptr());
}

}  // namespace kvferry::python
