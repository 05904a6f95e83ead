#include "transport/verbs/device.hpp"

#include <fmt/core.h>
#include <sys/resource.h>

#include <cerrno>

#include "kvferry/outcome.hpp"
#include "support/log.hpp"

namespace kvferry::verbs {
namespace {

rlimit memlock_limit() {
  rlimit limit{};
  getrlimit(RLIMIT_MEMLOCK, &limit);
  return limit;
}

std::string memlock_remedy() {
  const rlim_t limit = memlock_limit().rlim_cur;
  if (limit == RLIM_INFINITY) return "; the locked-memory limit (RLIMIT_MEMLOCK) is unlimited already";
  return fmt::format(
      "; the locked-memory limit (RLIMIT_MEMLOCK) is {} bytes for all registrations and queues together: "
      "raise it with `ulimit -l unlimited`, Docker's `--ulimit memlock=-1` or systemd's "
      "LimitMEMLOCK=infinity, or grant CAP_IPC_LOCK",
      limit);
}

}  // namespace

void raise_memlock_limit() {
  rlimit limit = memlock_limit();
  if (limit.rlim_cur == limit.rlim_max) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_MEMLOCK, &limit);
}

Device::Device(Api api, ibv_device& device)
    : api_(std::move(api)), name_(device.name), sysfs_(device.ibdev_path) {
  context_ = own(api_.open_device(&device), api_.close_device);
  if (!context_) {
    const std::string cause = error_text(errno);
    throw Error(Status::unavailable,
                fmt::format("cannot open {}: {}; this process needs to read and write /dev/infiniband/{}",
                            name_, cause, device.dev_name));
  }
  if (const int error = api_.query_device(context(), &limits_); error != 0) fail("query the device", error);
  domain_ = own(api_.alloc_pd(context()), api_.dealloc_pd);
  if (!domain_) fail("make a protection domain", errno);
  make_nonblocking(context_->async_fd);
}

void Device::fail(std::string_view what, int error) const {
  std::string reason = fmt::format("cannot {} on {}: {}", what, name_, error_text(error));
  if (error == ENOMEM || error == EPERM || error == EAGAIN) reason += memlock_remedy();
  throw Error(Status::failed, reason);
}

Owned<ibv_mr> Device::register_shared(std::span<std::byte> bytes) const {
  return register_with(bytes, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
                       true);
}

Owned<ibv_mr> Device::register_private(std::span<std::byte> bytes) const {
  return register_with(bytes, IBV_ACCESS_LOCAL_WRITE, false);
}

Owned<ibv_mr> Device::register_with(std::span<std::byte> bytes, int access, bool relaxed) const {
  if (bytes.size() > limits_.max_mr_size) {
    throw Error(
        Status::too_large,
        fmt::format("cannot register {} bytes on {}, which takes at most {} in one region (max_mr_size); "
                    "register the memory as several regions",
                    bytes.size(), name_, limits_.max_mr_size));
  }
  raise_memlock_limit();
  // The library drops the relaxed-ordering flag where the kernel does not know it.
  ibv_mr* const region = relaxed && api_.reg_mr_iova2 != nullptr
                             ? api_.reg_mr_iova2(domain(), bytes.data(), bytes.size(),
                                                 reinterpret_cast<std::uint64_t>(bytes.data()),
                                                 access | IBV_ACCESS_RELAXED_ORDERING)
                             : api_.reg_mr(domain(), bytes.data(), bytes.size(), access);
  if (region != nullptr) return own(region, api_.dereg_mr);

  const int error = errno;
  if (error == EFAULT) {
    throw Error(
        Status::invalid_argument,
        fmt::format("cannot register {} bytes on {}: some are read-only, unmapped or a shared mapping of "
                    "a file on disk, and RDMA needs writable host memory; copy them into some",
                    bytes.size(), name_));
  }
  fail(fmt::format("register {} bytes", bytes.size()), error);
}

void Device::add_watcher(std::weak_ptr<Watcher> watcher) {
  const std::lock_guard lock(mutex_);
  std::erase_if(watchers_, [](const auto& other) { return other.expired(); });
  watchers_.push_back(std::move(watcher));
}

std::vector<std::shared_ptr<Watcher>> Device::watchers() {
  std::vector<std::shared_ptr<Watcher>> alive;
  const std::lock_guard lock(mutex_);
  alive.reserve(watchers_.size());
  for (const auto& watcher : watchers_) {
    if (auto held = watcher.lock()) alive.push_back(std::move(held));
  }
  return alive;
}

void Device::tick() {
  ibv_async_event event{};
  while (api_.get_async_event(context(), &event) == 0) {
    // Outlives the acknowledgement: it may hold a lane's last owner, and destroying a queue waits for that.
    const auto alive = watchers();
    dispatch(event, alive);
    api_.ack_async_event(&event);
  }
  for (const auto& watcher : watchers()) watcher->on_tick();
}

void Device::dispatch(const ibv_async_event& event,
                      std::span<const std::shared_ptr<Watcher>> watchers) const {
  const ibv_event_type type = event.event_type;
  const auto tell_owner = [&](const void* owner) {
    for (const auto& watcher : watchers) {
      if (watcher.get() == owner) watcher->on_fault(type);
    }
  };
  switch (type) {
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
      return tell_owner(event.element.qp->qp_context);
    case IBV_EVENT_CQ_ERR:
      return tell_owner(event.element.cq->cq_context);
    case IBV_EVENT_DEVICE_FATAL:
      log::warning("{}: {}", name_, api_.event_type_str(type));
      for (const auto& watcher : watchers) watcher->on_fault(type);
      return;
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
      log::info("{}:{}: {}", name_, event.element.port_num, api_.event_type_str(type));
      for (const auto& watcher : watchers) watcher->on_port_event(event.element.port_num, type);
      return;
    default:
      log::debug("{}: {}", name_, api_.event_type_str(type));
  }
}

}  // namespace kvferry::verbs
