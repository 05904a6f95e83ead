#include "transport/verbs/gpu_direct.hpp"

#include <fmt/core.h>
#include <hwloc.h>

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <vector>

#include "kvferry/outcome.hpp"
#include "transport/cuda/direct.hpp"

namespace kvferry::verbs {
namespace {

Owned<ibv_mr> register_dma_buf(const Device& device, std::span<std::byte> bytes,
                               const cuda::MemoryFacts& facts) {
  const Api& api = device.api();
  if (api.reg_dmabuf_mr == nullptr) throw Error(Status::unavailable, "libibverbs is too old for dma-buf");
  const cuda::DmaBuf buffer = cuda::export_dma_buf(bytes, facts);
  ibv_mr* const region = api.reg_dmabuf_mr(device.domain(), buffer.offset, bytes.size(),
                                           cuda::address_of(bytes.data()), buffer.file.get(),
                                           IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE |
                                               IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING);
  if (region == nullptr) device.fail("register a dma-buf", errno);
  return own(region, api.dereg_mr);
}

// Loading it takes tens of milliseconds, so it is kept. Null if hwloc cannot read the machine.
hwloc_topology_t topology() {
  static hwloc_topology* const loaded = []() -> hwloc_topology_t {
    hwloc_topology_t made = nullptr;
    if (hwloc_topology_init(&made) != 0) return nullptr;
    hwloc_topology_set_flags(
        made, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
    // No OS devices: hwloc's plugins would start GPU runtimes to list them.
    hwloc_topology_set_type_filter(made, HWLOC_OBJ_BRIDGE, HWLOC_TYPE_FILTER_KEEP_ALL);
    hwloc_topology_set_type_filter(made, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_ALL);
    if (hwloc_topology_load(made) == 0) return made;
    hwloc_topology_destroy(made);
    return nullptr;
  }();
  return loaded;
}

// From the machine down, by way of its package and its bridges. Empty for what is not on the PCI bus.
std::vector<hwloc_obj_t> path_to(const std::string& pci_address) {
  std::vector<hwloc_obj_t> path;
  if (topology() == nullptr) return path;
  for (hwloc_obj_t next = hwloc_get_pcidev_by_busidstring(topology(), pci_address.c_str()); next != nullptr;
       next = next->parent) {
    path.insert(path.begin(), next);
  }
  return path;
}

std::string pci_address(const Device& device) {
  std::error_code missing;
  return std::filesystem::read_symlink(device.sysfs() / "device", missing).filename();
}

}  // namespace

Owned<ibv_mr> register_gpu(const Device& device, std::span<std::byte> bytes, const cuda::MemoryFacts& facts) {
  if (cuda::nic_writes(*facts.gpu) == cuda::NicWrites::never_sure) {
    throw Error(Status::unavailable, "the GPU's driver cannot flush a NIC's writes");
  }
  try {
    return register_dma_buf(device, bytes, facts);
  } catch (const Error& no_dma_buf) {
    try {
      return device.register_shared(bytes);
    } catch (const Error& error) {
      const bool unknown_memory = error.status() == Status::invalid_argument;
      throw Error(Status::unavailable,
                  fmt::format("{}; and {}", no_dma_buf.what(),
                              unknown_memory ? "nvidia_peermem is not loaded, or refused it" : error.what()));
    }
  }
}

std::size_t nearest_port(std::span<const Port> ports, const cuda::Gpu& gpu) {
  if (ports.size() == 1) return 0;
  const std::vector<hwloc_obj_t> to_gpu = path_to(cuda::pci_address(gpu));
  std::ptrdiff_t most_shared = 0;
  std::vector<std::size_t> equals;
  for (std::size_t port = 0; port < ports.size(); ++port) {
    const std::vector<hwloc_obj_t> to_nic = path_to(pci_address(*ports[port].device));
    const std::ptrdiff_t shared = std::ranges::mismatch(to_gpu, to_nic).in1 - to_gpu.begin();
    if (shared > most_shared) equals.clear();
    if (shared >= most_shared) equals.push_back(port);
    most_shared = std::max(most_shared, shared);
  }
  return equals[static_cast<std::size_t>(gpu.ordinal) % equals.size()];
}

}  // namespace kvferry::verbs
