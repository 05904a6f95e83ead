// GPU memory on a NIC.
#pragma once

#include <cstddef>
#include <span>

#include "transport/cuda/classify.hpp"
#include "transport/verbs/device.hpp"

namespace kvferry::verbs {

/// By dma-buf, else through nvidia_peermem. Throws Error, with why each failed.
Owned<ibv_mr> register_gpu(const Device& device, std::span<std::byte> bytes, const cuda::MemoryFacts& facts);

/// Behind the GPU's PCI switch, else its host bridge, else its NUMA node. GPUs take turns at equals.
std::size_t nearest_port(std::span<const Port> ports, const cuda::Gpu& gpu);

}  // namespace kvferry::verbs
