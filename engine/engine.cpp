#include "kvferry/engine.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include "engine/core.hpp"
#include "transport/shm/shared_file.hpp"

namespace kvferry {
namespace {

constexpr std::size_t max_name_bytes = 256;

struct Allocation {
  explicit Allocation(std::size_t size)
      : file(shm::make_shared_file(size)), mapping(file, shm::Mapping::Rights::read_write) {
    madvise(mapping.bytes().data(), size, MADV_HUGEPAGE);
  }

  Descriptor file;
  shm::Mapping mapping;
};

void check_region(std::size_t size, const std::string& name) {
  if (size == 0) throw Error(Status::invalid_argument, "a region cannot be empty");
  if (name.size() > max_name_bytes) {
    throw Error(Status::invalid_argument,
                fmt::format("a region's name has at most {} bytes", max_name_bytes));
  }
}

Region make_region(const std::shared_ptr<EngineCore>& core, std::span<std::byte> bytes, std::string name,
                   const std::shared_ptr<Allocation>& allocation) {
  const RegionId id =
      core->hub().add_region(bytes, std::move(name), allocation ? allocation->file.get() : -1);
  const auto unregister = [core, id, allocation](void*) {
    if (!core->leak_if_forked(core)) core->hub().remove_region(id);
  };
  return {id, bytes, std::shared_ptr<void>(nullptr, unregister)};
}

}  // namespace

std::string_view version() { return KVFERRY_VERSION; }

Engine::Engine(const EngineConfig& config)
    : core_(std::make_shared<EngineCore>(config)), address_(core_->hub().address().text()) {}

Engine::~Engine() { close(); }

void Engine::close() {
  if (!core_->leak_if_forked(core_)) core_->close();
}

Region Engine::register_memory(void* data, std::size_t size, std::string name) {
  check_region(size, name);
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  if (address == 0 || address + size < address) {
    throw Error(Status::invalid_argument,
                fmt::format("{} bytes at address {:#x} are not memory", size, address));
  }
  return make_region(core_, {static_cast<std::byte*>(data), size}, std::move(name), nullptr);
}

Region Engine::allocate(std::size_t size, std::string name) {
  std::shared_ptr<void> mapping;
  return allocate(size, std::move(name), mapping);
}

Region Engine::allocate(std::size_t size, std::string name, std::shared_ptr<void>& mapping) {
  check_region(size, name);
  const auto allocation = std::make_shared<Allocation>(size);
  mapping = allocation;
  return make_region(core_, allocation->mapping.bytes(), std::move(name), allocation);
}

Peer Engine::peer(std::string_view address) { return {core_, parse_address(address).text()}; }

std::vector<Notification> Engine::notifications(std::chrono::milliseconds timeout) {
  return core_->take_notifications(timeout);
}

int Engine::notification_descriptor() { return core_->notification_descriptor(); }

std::vector<LinkInfo> Engine::links() const {
  std::vector<LinkInfo> open;
  for (const auto& link : core_->hub().links()) {
    if (link->transport() != Transport::automatic && !link->closing())
      open.push_back({link->peer(), link->transport(), link->gpu_transport()});
  }
  return open;
}

EngineStats Engine::stats() const {
  const Counters& counters = core_->hub().counters();
  return {.bytes_written = counters.bytes_written.value(),
          .bytes_read = counters.bytes_read.value(),
          .refused_connections = counters.refused_connections.value(),
          .refused_transfers = counters.refused_transfers.value(),
          .fences = counters.fences.value(),
          .work_requests = counters.work_requests.value(),
          .doorbells = counters.doorbells.value(),
          .completions = counters.completions.value(),
          .gpu_to_gpu_bytes = counters.gpu_to_gpu_bytes.value()};
}

}  // namespace kvferry
