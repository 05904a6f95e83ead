// An open NIC: its protection domain, its registrations and its asynchronous events.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "transport/verbs/api.hpp"

namespace kvferry::verbs {

/// Hears from a device, on the progress thread. Its queues carry its address as their context.
class Watcher {
 public:
  Watcher() = default;
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  virtual ~Watcher() = default;

  /// The device, or one of this watcher's queues, is broken.
  virtual void on_fault(ibv_event_type type) = 0;
  /// A port went down or changed an address.
  virtual void on_port_event(int port, ibv_event_type type) = 0;
  virtual void on_tick() = 0;
};

/// Any thread may use it.
class Device {
 public:
  /// Throws Error.
  Device(Api api, ibv_device& device);

  [[nodiscard]] const Api& api() const { return api_; }
  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const std::filesystem::path& sysfs() const { return sysfs_; }
  [[nodiscard]] const ibv_device_attr& limits() const { return limits_; }
  [[nodiscard]] ibv_context* context() const { return context_.get(); }
  [[nodiscard]] ibv_pd* domain() const { return domain_.get(); }

  /// For peers to write and read. The result must not outlive this. Throws Error.
  [[nodiscard]] Owned<ibv_mr> register_shared(std::span<std::byte> bytes) const;
  /// The same for this side's own sends and receives, which no peer can address.
  [[nodiscard]] Owned<ibv_mr> register_private(std::span<std::byte> bytes) const;
  /// Throws Error with "cannot WHAT", the cause, and the remedy if it is one that users meet.
  [[noreturn]] void fail(std::string_view what, int error) const;

  void add_watcher(std::weak_ptr<Watcher> watcher);
  /// Reads and acknowledges every waiting event.
  void tick();

 private:
  [[nodiscard]] Owned<ibv_mr> register_with(std::span<std::byte> bytes, int access, bool relaxed) const;
  std::vector<std::shared_ptr<Watcher>> watchers();
  void dispatch(const ibv_async_event& event, std::span<const std::shared_ptr<Watcher>> watchers) const;

  const Api api_;
  const std::string name_;
  const std::filesystem::path sysfs_;
  Owned<ibv_context> context_;
  Owned<ibv_pd> domain_;
  ibv_device_attr limits_{};

  std::mutex mutex_;
  std::vector<std::weak_ptr<Watcher>> watchers_;
};

struct Port {
  std::shared_ptr<Device> device;
  std::uint8_t number = 1;

  [[nodiscard]] std::string name() const { return device->name() + ':' + std::to_string(number); }
};

/// Raises the soft limit on locked memory to the hard one. Registrations and queues both count against it.
void raise_memlock_limit();

}  // namespace kvferry::verbs
