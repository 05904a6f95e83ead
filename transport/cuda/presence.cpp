#include "transport/cuda/presence.hpp"

#include <dlfcn.h>

namespace kvferry::cuda {

// The one call that we make without cuda.h. Its ABI has never changed.
MemoryKind memory_kind_at(const void* pointer) {
  using GetAttribute = int(void* value, int attribute, std::uint64_t address);
  constexpr int memory_type = 2;  // CU_POINTER_ATTRIBUTE_MEMORY_TYPE
  constexpr unsigned host = 1;    // CU_MEMORYTYPE_HOST

  void* const library = dlopen(driver_library, RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return MemoryKind::host;
  auto* const get = reinterpret_cast<GetAttribute*>(dlsym(library, "cuPointerGetAttribute"));
  unsigned type = 0;
  const bool known = get != nullptr && get(&type, memory_type, reinterpret_cast<std::uint64_t>(pointer)) == 0;
  dlclose(library);
  if (!known) return MemoryKind::host;
  return type == host ? MemoryKind::pinned : MemoryKind::device;
}

}  // namespace kvferry::cuda
