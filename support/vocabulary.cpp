// The names of the API's enumerations.
#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "kvferry/config.hpp"
#include "kvferry/dtype.hpp"
#include "kvferry/outcome.hpp"
#include "support/text.hpp"

namespace kvferry {
namespace {

constexpr std::array<std::string_view, 12> status_names = {
    "landed",    "failed",    "cancelled",     "timed_out",    "peer_lost",   "mismatch",
    "duplicate", "too_large", "out_of_bounds", "unauthorized", "unavailable", "invalid_argument"};
static_assert(status_names.size() == static_cast<std::size_t>(Status::invalid_argument) + 1);

constexpr std::array<std::string_view, 5> transport_names = {"auto", "verbs", "tcp", "shm", "cuda"};

struct DTypeFacts {
  std::size_t size;
  std::string_view name;
  std::string_view safetensors;
  std::array<std::string_view, 2> other_names{};
};

constexpr std::array<DTypeFacts, 11> dtypes = {{
    {4, "float32", "F32", {"fp32", "float"}},
    {2, "float16", "F16", {"fp16", "half"}},
    {2, "bfloat16", "BF16"},
    {8, "float64", "F64", {"fp64", "double"}},
    {1, "float8_e4m3fn", "F8_E4M3", {"fp8_e4m3", "fp8_e4m3fn"}},
    {1, "float8_e5m2", "F8_E5M2", {"fp8_e5m2"}},
    {1, "int8", "I8"},
    {1, "uint8", "U8"},
    {2, "int16", "I16"},
    {4, "int32", "I32"},
    {8, "int64", "I64", {"long"}},
}};

const DTypeFacts& facts_of(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  if (index >= dtypes.size()) throw Error(Status::mismatch, fmt::format("dtype number {} is unknown", index));
  return dtypes.at(index);
}

}  // namespace

std::string_view to_string(Status status) { return status_names.at(static_cast<std::size_t>(status)); }

Status parse_status(std::string_view name) {
  const auto* found = std::ranges::find(status_names, folded(name));
  if (found == status_names.end()) {
    throw Error(Status::invalid_argument, fmt::format("unknown status '{}'", printable(name)));
  }
  return static_cast<Status>(found - status_names.begin());
}

std::string to_string(const Outcome& outcome) {
  if (outcome.reason.empty()) return std::string(to_string(outcome.status));
  return fmt::format("{}: {}", to_string(outcome.status), printable(outcome.reason));
}

std::string printable(std::string_view text) {
  std::string result;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    // U+0080 to U+009F are terminal controls too.
    if (byte == 0xC2 && i + 1 < text.size() && (static_cast<unsigned char>(text[i + 1]) & 0xE0U) == 0x80) {
      result += fmt::format("\\u{:04x}", static_cast<unsigned char>(text[++i]));
    } else if (byte < 0x20 || byte == 0x7F) {
      result += fmt::format("\\x{:02x}", byte);
    } else {
      result += text[i];
    }
  }
  return result;
}

std::string_view to_string(Transport transport) {
  return transport_names.at(static_cast<std::size_t>(transport));
}

Transport parse_transport(std::string_view name) {
  const auto* found = std::ranges::find(transport_names, folded(name));
  if (found == transport_names.end()) {
    throw Error(Status::invalid_argument,
                fmt::format("unknown transport '{}'; use auto, verbs, tcp, shm or cuda", printable(name)));
  }
  return static_cast<Transport>(found - transport_names.begin());
}

std::size_t size_of(DType dtype) { return facts_of(dtype).size; }
std::string_view to_string(DType dtype) { return facts_of(dtype).name; }
std::string_view safetensors_name(DType dtype) { return facts_of(dtype).safetensors; }

DType parse_dtype(std::string_view name) {
  std::string wanted = folded(name);
  for (const std::string_view prefix : {"torch.", "numpy.", "np."}) {
    if (wanted.starts_with(prefix)) wanted.erase(0, prefix.size());
  }
  std::string known;
  for (std::size_t i = 0; i < dtypes.size(); ++i) {
    const DTypeFacts& facts = dtypes.at(i);
    if (wanted == facts.name || wanted == folded(facts.safetensors) ||
        (!wanted.empty() && std::ranges::count(facts.other_names, wanted) > 0)) {
      return static_cast<DType>(i);
    }
    known += fmt::format("{}{}", i > 0 ? ", " : "", facts.name);
  }
  throw Error(Status::invalid_argument, fmt::format("unknown dtype '{}'; use {}", printable(name), known));
}

}  // namespace kvferry
