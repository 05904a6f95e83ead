// The engine and its one-sided calls. Threads: any thread may call anything here, at the same time,
// except that an object must not be destroyed or moved while it is in use.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/batch.hpp"
#include "kvferry/config.hpp"
#include "kvferry/export.hpp"
#include "kvferry/outcome.hpp"
#include "kvferry/region.hpp"

namespace kvferry {

class EngineCore;

/// The release, such as "0.1.0".
KVFERRY_API std::string_view version();

struct TransferOptions {
  static constexpr std::size_t max_notification_bytes = 1024;

  /// Writes only. Unless empty, the target gets it once the bytes are in place.
  std::string notification{};
  /// Unset means Deadlines::transfer.
  std::optional<std::chrono::milliseconds> timeout{};
};

struct Notification {
  std::string peer;  ///< The address that the writer advertises.
  std::string text;
};

/// A write or read under way. Its local memory is in use until it has an outcome.
class KVFERRY_API Completion {
 public:
  struct State;
  explicit Completion(std::shared_ptr<State> state) : state_(std::move(state)) {}

  [[nodiscard]] std::optional<Outcome> poll() const;
  [[nodiscard]] Outcome wait() const;
  /// Nothing after `timeout`; the transfer carries on.
  [[nodiscard]] std::optional<Outcome> wait(std::chrono::milliseconds timeout) const;
  /// Calls back once there is an outcome: now, or on a thread of the engine, which it must not hold up.
  void then(std::function<void()> callback) const;

 private:
  std::shared_ptr<State> state_;
};

/// Another engine, by address. It connects on first use, and again after a failure or a restart.
/// Transfers that are open at the same time may land in any order.
class KVFERRY_API Peer {
 public:
  /// The peer's regions, oldest first. Blocks for a round trip. Throws Error.
  [[nodiscard]] std::vector<RemoteRegion> regions() const;
  /// The newest region of that name. Throws Error if there is none.
  [[nodiscard]] RemoteRegion region(std::string_view name) const;
  /// The transport in use. Blocks until connected. Throws Error.
  [[nodiscard]] Transport transport() const;

  /// These block until the bytes are in place, or will never be touched again on this side.
  [[nodiscard]] Outcome write(const Batch& batch, const TransferOptions& options = {}) const;
  [[nodiscard]] Outcome read(const Batch& batch, const TransferOptions& options = {}) const;

  [[nodiscard]] Completion start_write(Batch batch, const TransferOptions& options = {}) const;
  [[nodiscard]] Completion start_read(Batch batch, const TransferOptions& options = {}) const;

 private:
  friend class Engine;
  Peer(std::shared_ptr<EngineCore> core, std::string address)
      : core_(std::move(core)), address_(std::move(address)) {}

  std::shared_ptr<EngineCore> core_;
  std::string address_;
};

struct LinkInfo {
  std::string peer;
  Transport transport = Transport::automatic;
  Transport gpu_transport = Transport::automatic;  ///< `cuda` once a GPU has pulled over it, else the same.
};

/// Totals since the engine started.
struct EngineStats {
  std::uint64_t bytes_written = 0;        ///< By writes and rooms that this engine started, once landed.
  std::uint64_t bytes_read = 0;           ///< By reads that this engine started, once landed.
  std::uint64_t refused_connections = 0;  ///< Incoming ones that failed the handshake.
  std::uint64_t refused_transfers = 0;    ///< Incoming ones that named memory they may not touch.
  std::uint64_t fences = 0;               ///< Links cut because a peer did not stop writing in time.
  std::uint64_t work_requests = 0;        ///< Verbs only, like the next two.
  std::uint64_t doorbells = 0;
  std::uint64_t completions = 0;
  std::uint64_t gpu_to_gpu_bytes = 0;  ///< That peers pulled from this engine by `cuda`, once landed.
};

/// One for each rank. Destroying it ends every open transfer and room as cancelled.
class KVFERRY_API Engine {
 public:
  /// Returns once it is listening. Throws Error.
  explicit Engine(const EngineConfig& config = {});
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  /// Does what the destructor does, while other threads may still use the engine. Later transfers and rooms
  /// end as cancelled.
  void close();

  /// HOST:PORT, as peers should dial it.
  [[nodiscard]] const std::string& address() const { return address_; }

  /// Registers the caller's host or GPU memory, which must stay mapped for as long as the Region lives.
  /// Ranges may overlap or repeat: each registration stands alone. Peers see the name. Throws Error.
  [[nodiscard]] Region register_memory(void* data, std::size_t size, std::string name = {});
  /// Zeroed, registered memory, which a peer on this host copies from directly. Throws Error.
  [[nodiscard]] Region allocate(std::size_t size, std::string name = {});
  /// The same, and the memory stays mapped after the Region has gone, for as long as `mapping` lives.
  [[nodiscard]] Region allocate(std::size_t size, std::string name, std::shared_ptr<void>& mapping);

  /// Throws Error if `address` is not HOST:PORT. Does not connect yet.
  [[nodiscard]] Peer peer(std::string_view address);

  /// Takes the notifications that have arrived, waiting up to `timeout` for the first.
  [[nodiscard]] std::vector<Notification> notifications(std::chrono::milliseconds timeout = {});
  /// Readable while there are notifications. Poll it; do not read or close it.
  [[nodiscard]] int notification_descriptor();

  [[nodiscard]] std::vector<LinkInfo> links() const;
  [[nodiscard]] EngineStats stats() const;

  /// For the library's own classes.
  [[nodiscard]] const std::shared_ptr<EngineCore>& core() const { return core_; }

 private:
  std::shared_ptr<EngineCore> core_;
  std::string address_;
};

}  // namespace kvferry
