#pragma once

#include "engine/fanout/mesh.hpp"

namespace kvferry::fanout {

/// As Group::share_gpu_memory().
SharedGpuMemory share_gpu_memory(Mesh& mesh, std::span<std::byte> mine);

}  // namespace kvferry::fanout
