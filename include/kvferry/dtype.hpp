// Element types. Threads: any.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "kvferry/export.hpp"

namespace kvferry {

/// The numbers cross the wire, so new ones go at the end.
enum class DType : std::uint8_t {
  float32,
  float16,
  bfloat16,
  float64,
  float8_e4m3fn,
  float8_e5m2,
  int8,
  uint8,
  int16,
  int32,
  int64,
};

KVFERRY_API std::size_t size_of(DType dtype);
/// PyTorch's name without its prefix, such as "bfloat16".
KVFERRY_API std::string_view to_string(DType dtype);
/// The name in a safetensors header, such as "BF16".
KVFERRY_API std::string_view safetensors_name(DType dtype);
/// Takes the usual spellings in any letter case: "bf16", "BF16", "torch.bfloat16". Throws Error.
KVFERRY_API DType parse_dtype(std::string_view name);

}  // namespace kvferry
