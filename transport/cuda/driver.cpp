#include "transport/cuda/driver.hpp"

#include <fmt/core.h>

#include "kvferry/outcome.hpp"
#include "support/library.hpp"
#include "transport/cuda/presence.hpp"

namespace kvferry::cuda {
namespace {

template <class Function>
void bind(Function*& function, const char* name, int version) {
  function = reinterpret_cast<Function*>(find_driver_function(name, version));
  if (function == nullptr) throw Error(Status::unavailable, fmt::format("{} lacks {}", driver_library, name));
}

}  // namespace

void* find_driver_function(const char* name, int version) {
  static const auto get_address = [] {
    PFN_cuGetProcAddress_v12000 function = nullptr;
    Library(driver_library).bind(function, "cuGetProcAddress_v2");
    return function;
  }();
  void* address = nullptr;
  const CUresult result = get_address(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  return result == CUDA_SUCCESS ? address : nullptr;
}

const Driver& driver() {
  static const Driver loaded = [] {
    Driver table;
#define KVFERRY_BIND(name, version) bind(table.name, #name, version);
    KVFERRY_CUDA_FUNCTIONS(KVFERRY_BIND)
#undef KVFERRY_BIND
    return table;
  }();
  return loaded;
}

std::string error_text(CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  driver().cuGetErrorName(result, &name);
  driver().cuGetErrorString(result, &meaning);
  if (name == nullptr || meaning == nullptr) return fmt::format("CUDA error {}", static_cast<int>(result));
  return fmt::format("{} ({})", meaning, name);
}

void check(CUresult result, std::string_view what) {
  if (result != CUDA_SUCCESS)
    throw Error(Status::failed, fmt::format("cannot {}: {}", what, error_text(result)));
}

}  // namespace kvferry::cuda
