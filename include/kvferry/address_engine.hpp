// One-sided calls by virtual address, which is what the drop-in interfaces are made of. Threads: once open()
// has returned, any thread may call anything here, at the same time, but not while it is being destroyed.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "kvferry/export.hpp"
#include "kvferry/outcome.hpp"

namespace kvferry {

/// Piece i is `lengths[i]` bytes, at `local[i]` here and at `remote[i]` in the peer.
struct AddressLists {
  std::span<const std::uint64_t> local{};
  std::span<const std::uint64_t> remote{};
  std::span<const std::uint64_t> lengths{};
};

/// Each field copies `length` bytes for every pair of pages, at base + page x stride on each side.
struct AddressPages {
  static constexpr std::size_t values_per_field = 5;

  std::span<const std::int64_t> first_pages{};
  std::span<const std::int64_t> second_pages{};
  /// For each: the first side's base and stride, the second's, and the length.
  std::span<const std::int64_t> fields{};
  bool peer_first = false;  ///< Otherwise the first side is this one.
};

struct AddressEngineConfig {
  /// The name by which peers know this host. On loopback it listens only there, and otherwise everywhere.
  std::string_view host{};
  /// "P2PHANDSHAKE" takes any free port. Any other is never contacted, and `host` then gives the port.
  std::string_view metadata = "P2PHANDSHAKE";
  std::string_view devices{};  ///< Comma-separated. Empty allows all.
  /// Unless MC_TRANSFER_TIMEOUT is set. Each transfer gets a nanosecond a byte more.
  std::chrono::seconds timeout{30};
};

/// A peer is named by its session id: HOST:PORT, with or without brackets around an IPv6 address. Each piece
/// lies within one registered range on each side. Nothing throws, and every failure is logged once.
class KVFERRY_API AddressEngine {
 public:
  enum class Way : std::uint8_t { write, read };
  /// Names a transfer under way. 0 is none.
  using Ticket = std::uint64_t;

  AddressEngine();
  AddressEngine(const AddressEngine&) = delete;
  AddressEngine& operator=(const AddressEngine&) = delete;
  ~AddressEngine();

  /// Starts the engine, once, under the MC_* variables that say where and how to connect.
  Outcome open(const AddressEngineConfig& config) noexcept;
  /// 0 until it is open.
  [[nodiscard]] std::uint16_t port() const noexcept;

  /// All or none. A range that overlaps another is a `duplicate`.
  Outcome register_ranges(std::span<const std::uint64_t> addresses,
                          std::span<const std::uint64_t> sizes) noexcept;
  /// Takes the starts of ranges. One that is unknown is `out_of_bounds`, and the others still go.
  Outcome unregister_ranges(std::span<const std::uint64_t> addresses) noexcept;
  /// The start of new, registered memory, which unregistering frees. 0 on failure.
  std::uint64_t allocate(std::uint64_t size) noexcept;

  /// Blocks until the bytes are in place. Learns the peer's ranges again if they have changed.
  Outcome transfer(Way way, std::string_view peer, const AddressLists& pieces) noexcept;
  Outcome transfer(Way way, std::string_view peer, const AddressPages& pieces) noexcept;

  /// Blocks for a round trip, and then starts the transfer. 0 on failure.
  Ticket start(Way way, std::string_view peer, const AddressLists& pieces) noexcept;
  /// Whichever of these two gives the outcome also ends the ticket.
  std::optional<Outcome> poll(Ticket ticket) noexcept;
  Outcome wait(Ticket ticket) noexcept;

  /// Whether the peer answers.
  Outcome probe(std::string_view peer) noexcept;
  /// The start of the peer's oldest range, or 0.
  std::uint64_t first_address(std::string_view peer) noexcept;

  /// Logs a call that a binding has turned away, and gives it as an outcome.
  static Outcome refuse(std::string_view call, std::string_view reason) noexcept;

 private:
  class Impl;
  [[nodiscard]] Impl& opened() const;

  std::unique_ptr<Impl> impl_;
};

}  // namespace kvferry
