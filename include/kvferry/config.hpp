// An engine's settings. Threads: plain values, usable from any thread.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "kvferry/export.hpp"

namespace kvferry {

/// `automatic` takes the first of shm, verbs and tcp that works for a pair. A named one never falls back.
///
/// `cuda` copies from GPU to GPU, and takes host memory over shm or tcp. `automatic` uses it where it works.
enum class Transport : std::uint8_t { automatic, verbs, tcp, shm, cuda };

/// "auto", "verbs", "tcp", "shm" or "cuda".
KVFERRY_API std::string_view to_string(Transport transport);
/// The reverse, in any letter case. Throws Error.
KVFERRY_API Transport parse_transport(std::string_view name);

struct VerbsConfig {
  std::vector<std::string> devices{};  ///< "mlx5_0" or "mlx5_0:1". Empty allows every active port.
  std::optional<int> gid_index{};      ///< Unset picks a routable RoCE v2 entry.
  int traffic_class = 0;
  int service_level = 0;
  int pkey_index = 0;
  int queue_pairs = 2;   ///< For each peer. RoCE spreads traffic over paths only across queue pairs.
  int ack_timeout = 14;  ///< One of seven tries lasts 4.096 µs x 2^ack_timeout.
  /// Runs of up to this many bytes are packed, and scattered by the target's CPU. 0 turns packing off.
  int pack_threshold = 1024;
  int max_mtu = 4096;  ///< For a path that takes less than its ports do.
};

struct Deadlines {
  using Duration = std::chrono::milliseconds;

  Duration space = std::chrono::seconds(300);    ///< A staged item waits this long for a slot.
  Duration peer = std::chrono::seconds(120);     ///< A room waits this long for its other side.
  Duration transfer = std::chrono::seconds(60);  ///< Bytes may take this long to move.
  Duration connect = std::chrono::seconds(10);   ///< Reaching a peer, with the handshake.
  Duration silence = std::chrono::seconds(15);   ///< A peer with open work that says nothing is lost.
  Duration fence = std::chrono::seconds(1);      ///< A verbs peer that has not stopped by then is cut off.
};

/// Both ends are included.
struct PortRange {
  std::uint16_t first = 0;
  std::uint16_t last = 0;
};

struct EngineConfig {
  std::string listen = "127.0.0.1:0";  ///< HOST or HOST:PORT. Port 0 takes a free one.
  std::optional<PortRange> ports{};    ///< Where to look for that free port.
  std::string advertise{};             ///< HOST or HOST:PORT for peers to dial, if not the listening one.
  Transport transport = Transport::automatic;
  VerbsConfig verbs{};
  Deadlines deadlines{};
  std::uint64_t ring_budget = std::uint64_t{256} << 20;  ///< Bytes of bulk rings, over all peers.
  std::string secret{};  ///< Empty reads KVFERRY_SECRET, KVFERRY_SECRET_FILE or the user's own file.
};

}  // namespace kvferry
