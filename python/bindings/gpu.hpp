#pragma once

#include "kvferry/vmm.hpp"
#include "tensor.hpp"

namespace kvferry::python {

using HandleKindName = Typed<"kvferry.HandleKind">;

HandleKindName name_of(HandleKind kind);
Exported exported(const GpuMemory& memory, std::optional<int> gpu);

}  // namespace kvferry::python
