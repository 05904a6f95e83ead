// How one end of a connection is addressed, and how two ends agree on a path.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kvferry/config.hpp"
#include "transport/verbs/device.hpp"

namespace kvferry::verbs {

inline constexpr int max_queue_pairs = 16;
/// A path names its GID in one byte.
inline constexpr int max_gid_index = 255;

using Gid = std::array<std::uint8_t, 16>;

struct Endpoint {
  struct QueuePair {
    std::uint32_t number = 0;
    std::uint32_t first_packet = 0;  ///< The sequence number that it starts sending with.
  };

  bool infiniband = false;  ///< Otherwise RoCE.
  bool needs_grh = false;
  std::uint16_t lid = 0;
  Gid gid{};
  std::uint8_t gid_index = 0;
  ibv_mtu mtu = IBV_MTU_256;
  std::uint32_t max_message = 0;
  std::uint8_t reads_served = 0;  ///< How many reads may be under way towards it, on one queue pair.
  std::vector<QueuePair> queue_pairs{};
  std::optional<QueuePair> staging{};  ///< One more, if this end packs.
};

/// The port as it is now, without queue pairs. Throws Error if it is not usable with `config`.
Endpoint local_endpoint(const Port& port, const VerbsConfig& config);
/// All zero if the entry is empty.
Gid gid_at(const Port& port, int index);
/// For the log, such as "RoCE, GID 3 (::ffff:10.0.0.1), MTU 4096".
std::string describe(const Endpoint& endpoint);

std::string encode(const Endpoint& endpoint);
/// Throws Error. Trusts nothing in `text`.
Endpoint decode_endpoint(const std::string& text);

/// Throws Error if no path can join the two.
ibv_ah_attr path_between(const Port& port, const VerbsConfig& config, const Endpoint& local,
                         const Endpoint& peer);

}  // namespace kvferry::verbs
