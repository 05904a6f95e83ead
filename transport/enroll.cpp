#include "transport/enroll.hpp"

#include <fmt/core.h>

#include "transport/cuda/resident.hpp"

namespace kvferry {

RegionRecord enroll(std::span<std::byte> bytes, Fabric* fabric, cuda::Stations& stations) {
  RegionRecord record{.bytes = bytes};
  cuda::MemoryFacts facts = cuda::classify(bytes);
  if (facts.kind != cuda::MemoryKind::device) {
    if (fabric != nullptr) record.keys = fabric->enroll(bytes);
    return record;
  }
  if (facts.gpu->ordinal > max_place) {
    throw Error(Status::too_large, fmt::format("only GPUs 0 to {} can be used", max_place));
  }
  cuda::Station& station = stations.open(*facts.gpu);
  if (fabric != nullptr) record.keys = fabric->enroll_gpu(bytes, facts);
  if (record.keys) stations.expect_nic_writes(*facts.gpu);
  record.device = std::make_shared<cuda::Resident>(std::move(facts), station);
  return record;
}

}  // namespace kvferry
