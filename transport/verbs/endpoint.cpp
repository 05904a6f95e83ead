#include "transport/verbs/endpoint.hpp"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <tuple>

#include "kvferry/outcome.hpp"

namespace kvferry::verbs {
namespace {

constexpr std::uint32_t max_24_bits = 0xffffff;

bool is_ipv4(const Gid& gid) {
  constexpr std::array<std::uint8_t, 12> mapped{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff};
  return std::equal(mapped.begin(), mapped.end(), gid.begin());
}

bool is_link_local(const Gid& gid) {
  return is_ipv4(gid) ? gid[12] == 169 && gid[13] == 254 : gid[0] == 0xfe && (gid[1] & 0xc0U) == 0x80;
}

bool is_container_interface(std::string_view name) {
  constexpr std::array prefixes{"docker", "br-",    "veth",  "virbr", "cni",  "flannel",
                                "cali",   "cilium", "weave", "kube-", "tunl", "vxlan"};
  return std::ranges::any_of(prefixes, [&](const char* prefix) { return name.starts_with(prefix); });
}

std::string gid_text(const Gid& gid) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET6, gid.data(), text.data(), text.size());
}

// Empty if it cannot be read, as for an entry of another network namespace.
std::string gid_attribute(const Port& port, const char* attribute, int index) {
  std::ifstream file(port.device->sysfs() /
                     fmt::format("ports/{}/gid_attrs/{}/{}", port.number, attribute, index));
  std::string line;
  std::getline(file, line);
  return line;
}

int best_roce_gid(const Port& port, int table_size) {
  std::optional<std::tuple<bool, bool, bool, bool>> best_rank;
  int best = 0;
  for (int index = 0; index < std::min(table_size, max_gid_index + 1); ++index) {
    const Gid gid = gid_at(port, index);
    if (gid == Gid{}) continue;
    const std::string type = gid_attribute(port, "types", index);
    if (type.empty()) continue;
    const std::tuple rank(type == "RoCE v2", !is_link_local(gid),
                          !is_container_interface(gid_attribute(port, "ndevs", index)), is_ipv4(gid));
    if (best_rank && rank <= *best_rank) continue;
    best_rank = rank;
    best = index;
  }
  if (best_rank) return best;
  throw Error(Status::unavailable,
              fmt::format("{} has no usable GID; give its interface an IP address in this network namespace",
                          port.name()));
}

template <class T>
T number(const nlohmann::json& object, const char* key, std::uint64_t least = 0,
         std::uint64_t most = std::numeric_limits<T>::max()) {
  const nlohmann::json& value = object.at(key);
  if (value.is_number_unsigned() && value >= least && value <= most) return value.get<T>();
  throw Error(Status::mismatch, fmt::format("the peer's RDMA address has a bad {}", key));
}

}  // namespace

Gid gid_at(const Port& port, int index) {
  ibv_gid gid{};
  if (port.device->api().query_gid(port.device->context(), port.number, index, &gid) != 0) return {};
  return std::bit_cast<Gid>(gid);
}

Endpoint local_endpoint(const Port& port, const VerbsConfig& config) {
  const Device& device = *port.device;
  ibv_port_attr state{};
  if (const int error = device.api().query_port(device.context(), port.number, &state); error != 0) {
    device.fail(fmt::format("query port {}", port.number), error);
  }
  if (state.state != IBV_PORT_ACTIVE) {
    throw Error(Status::unavailable, fmt::format("port {} is not active", port.name()));
  }
  if (state.link_layer != IBV_LINK_LAYER_INFINIBAND && state.link_layer != IBV_LINK_LAYER_ETHERNET) {
    throw Error(Status::unavailable, fmt::format("{} is neither InfiniBand nor Ethernet", port.name()));
  }
  if (config.pkey_index >= std::max<int>(state.pkey_tbl_len, 1)) {
    throw Error(Status::invalid_argument, fmt::format("pkey_index {} is past the {} entries that {} has",
                                                      config.pkey_index, state.pkey_tbl_len, port.name()));
  }

  const bool infiniband = state.link_layer == IBV_LINK_LAYER_INFINIBAND;
  int index = config.gid_index.value_or(0);
  if (!config.gid_index && !infiniband) index = best_roce_gid(port, state.gid_tbl_len);
  const Gid gid = index < state.gid_tbl_len ? gid_at(port, index) : Gid{};
  if (config.gid_index && gid == Gid{}) {
    throw Error(Status::invalid_argument,
                fmt::format("{} has no GID at index {}; `ibv_devinfo -v` lists them, and leaving gid_index "
                            "unset picks one",
                            port.name(), index));
  }
  return {.infiniband = infiniband,
          .needs_grh = !infiniband || (state.flags & IBV_QPF_GRH_REQUIRED) != 0,
          .lid = state.lid,
          .gid = gid,
          .gid_index = static_cast<std::uint8_t>(index),
          .mtu = std::min(state.active_mtu,
                          static_cast<ibv_mtu>(std::bit_width(static_cast<unsigned>(config.max_mtu) / 256))),
          .max_message = state.max_msg_sz,
          .reads_served = static_cast<std::uint8_t>(std::clamp(device.limits().max_qp_rd_atom, 0, 255))};
}

std::string describe(const Endpoint& endpoint) {
  const bool stays_local = !endpoint.infiniband && is_link_local(endpoint.gid);
  return fmt::format("{}, GID {} ({}{}), MTU {}",
                     endpoint.infiniband ? fmt::format("InfiniBand, LID {}", endpoint.lid) : "RoCE",
                     endpoint.gid_index, gid_text(endpoint.gid), stays_local ? ", link-local" : "",
                     128 << endpoint.mtu);
}

std::string encode(const Endpoint& endpoint) {
  const auto encode_pair = [](const Endpoint::QueuePair& pair) {
    return nlohmann::json{{"number", pair.number}, {"first_packet", pair.first_packet}};
  };
  auto queue_pairs = nlohmann::json::array();
  for (const auto& pair : endpoint.queue_pairs) queue_pairs.push_back(encode_pair(pair));
  return nlohmann::json{{"infiniband", endpoint.infiniband},
                        {"needs_grh", endpoint.needs_grh},
                        {"lid", endpoint.lid},
                        {"gid", gid_text(endpoint.gid)},
                        {"gid_index", endpoint.gid_index},
                        {"mtu", static_cast<unsigned>(endpoint.mtu)},
                        {"max_message", endpoint.max_message},
                        {"reads_served", endpoint.reads_served},
                        {"queue_pairs", queue_pairs},
                        {"staging", endpoint.staging ? encode_pair(*endpoint.staging) : nlohmann::json()}}
      .dump();
}

Endpoint decode_endpoint(const std::string& text) try {
  constexpr std::size_t max_bytes = 4096;
  if (text.size() > max_bytes) throw Error(Status::mismatch, "the peer's RDMA address is too long");
  const auto object = nlohmann::json::parse(text);
  Endpoint endpoint{.infiniband = object.at("infiniband").get<bool>(),
                    .needs_grh = object.at("needs_grh").get<bool>(),
                    .lid = number<std::uint16_t>(object, "lid"),
                    .gid_index = number<std::uint8_t>(object, "gid_index"),
                    .mtu = static_cast<ibv_mtu>(number<unsigned>(object, "mtu", IBV_MTU_256, IBV_MTU_4096)),
                    .max_message = number<std::uint32_t>(object, "max_message", 1),
                    .reads_served = number<std::uint8_t>(object, "reads_served")};
  if (inet_pton(AF_INET6, object.at("gid").get<std::string>().c_str(), endpoint.gid.data()) != 1) {
    throw Error(Status::mismatch, "the peer's RDMA address has a bad gid");
  }
  const auto decode_pair = [](const nlohmann::json& pair) {
    return Endpoint::QueuePair{number<std::uint32_t>(pair, "number", 0, max_24_bits),
                               number<std::uint32_t>(pair, "first_packet", 0, max_24_bits)};
  };
  for (const auto& pair : object.at("queue_pairs")) endpoint.queue_pairs.push_back(decode_pair(pair));
  if (const auto pair = object.value("staging", nlohmann::json()); !pair.is_null()) {
    endpoint.staging = decode_pair(pair);
  }
  if (endpoint.queue_pairs.empty())
    throw Error(Status::mismatch, "the peer's RDMA address has no queue pair");
  return endpoint;
} catch (const nlohmann::json::exception& error) {
  throw Error(Status::mismatch,
              fmt::format("the peer's RDMA address is malformed: {}", printable(error.what())));
}

ibv_ah_attr path_between(const Port& port, const VerbsConfig& config, const Endpoint& local,
                         const Endpoint& peer) {
  if (local.infiniband != peer.infiniband || (!local.infiniband && is_ipv4(local.gid) != is_ipv4(peer.gid))) {
    throw Error(
        Status::unavailable,
        fmt::format("{} ({}) and the peer's port ({}) are on different kinds of network; choose others "
                    "with the devices and gid_index settings",
                    port.name(), describe(local), describe(peer)));
  }
  ibv_ah_attr path{};
  path.port_num = port.number;
  path.sl = static_cast<std::uint8_t>(config.service_level);
  if (local.infiniband) path.dlid = peer.lid;
  const bool same_subnet = std::equal(local.gid.begin(), local.gid.begin() + 8, peer.gid.begin());
  if (local.needs_grh || peer.needs_grh || !same_subnet) {
    path.is_global = 1;
    path.grh.dgid = std::bit_cast<ibv_gid>(peer.gid);
    path.grh.sgid_index = local.gid_index;
    path.grh.hop_limit = 255;
    path.grh.traffic_class = static_cast<std::uint8_t>(config.traffic_class);
  }
  return path;
}

}  // namespace kvferry::verbs
