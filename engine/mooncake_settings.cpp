#include "engine/mooncake_settings.hpp"

#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <filesystem>

#include "control/require.hpp"
#include "support/address.hpp"
#include "support/text.hpp"

namespace kvferry {
namespace {

using control::require;
using Names = std::vector<std::string>;

constexpr PortRange default_ports{15000, 17000};
constexpr std::chrono::seconds least_timeout{5};
constexpr int default_connect_seconds = 5;

// As in Mooncake, even an empty value or 0 counts.
bool is_set(const char* name) { return std::getenv(name) != nullptr; }

std::string text_of(const char* name) {
  const char* const value = std::getenv(name);
  return trimmed(value != nullptr ? value : "");
}

std::optional<int> number_of(const char* name, int least, int most) {
  const std::string text = text_of(name);
  if (text.empty()) return std::nullopt;
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && end == text.data() + text.size() && value >= least && value <= most,
          "{} is '{}', and must be a whole number from {} to {}", name, text, least, most);
  return value;
}

Names names_in(std::string_view list) {
  Names names;
  boost::split(names, list, boost::is_any_of(","));
  std::ranges::transform(names, names.begin(), folded);
  std::erase(names, "");
  return names;
}

Names kernel_devices() {
  Names names;
  std::error_code none;
  for (const auto& entry : std::filesystem::directory_iterator("/sys/class/infiniband", none))
    names.push_back(folded(entry.path().filename().string()));
  std::ranges::sort(names);
  return names;
}

void choose_devices(std::string_view given, EngineConfig& config) {
  Names& devices = config.verbs.devices;
  devices = names_in(given);
  if (devices.empty()) devices = names_in(text_of("MC_TE_FILTERS"));
  const Names excluded = devices.empty() ? names_in(text_of("MC_TE_FILTERS_EXCLUDE")) : Names();
  const std::optional<int> port = number_of("MC_IB_PORT", 1, 255);
  if (devices.empty() && (port || !excluded.empty())) devices = kernel_devices();
  const auto is_excluded = [&](const std::string& name) { return std::ranges::count(excluded, name) > 0; };
  if (std::erase_if(devices, is_excluded) > 0 && devices.empty()) {  // An empty list would allow them all.
    require(config.transport != Transport::verbs,
            "MC_FORCE_HCA is set, but MC_TE_FILTERS_EXCLUDE leaves no device");
    config.transport = Transport::tcp;
  }
  for (std::string& device : devices) {
    if (port && device.find(':') == std::string::npos) device += fmt::format(":{}", *port);
  }
}

void choose_path(VerbsConfig& verbs) {
  verbs.gid_index = number_of("MC_GID_INDEX", 0, 255);
  verbs.pkey_index = number_of("MC_PKEY_INDEX", 0, 65535).value_or(verbs.pkey_index);
  verbs.max_mtu = number_of("MC_MTU", 256, 4096).value_or(verbs.max_mtu);
  // For these two, -1 is Mooncake's way to say unset.
  verbs.traffic_class = std::max(number_of("MC_IB_TC", -1, 255).value_or(0), 0);
  verbs.service_level = std::max(number_of("MC_IB_SL", -1, 15).value_or(0), 0);
}

void choose_address(const AddressEngineConfig& given, EngineConfig& config) {
  Address own = parse_address(given.host, 0);
  if (folded(given.metadata) == "p2phandshake") {
    own.port = 0;
  } else {
    require(own.port != 0,
            "no metadata service is used, so with '{}' the host '{}' needs a port for peers to dial",
            given.metadata, given.host);
  }
  const std::string host = folded(own.host);
  const bool ipv6 = host.find(':') != std::string::npos;
  const bool binds_itself =
      host == "localhost" || host.starts_with("127.") || host == "::1" || host == "0.0.0.0" || host == "::";
  // Any other name may be one that only peers resolve to us, as behind NAT.
  const std::string everywhere = ipv6 || is_set("MC_USE_IPV6") ? "::" : "0.0.0.0";
  config.listen = Address{binds_itself ? host : everywhere, own.port}.text();
  if (!binds_itself) config.advertise = own.text();

  const auto first = number_of("MC_MIN_RPC_PORT", 1, 65535).value_or(default_ports.first);
  const auto last = number_of("MC_MAX_RPC_PORT", 1, 65535).value_or(default_ports.last);
  require(first <= last, "MC_MIN_RPC_PORT is {}, above MC_MAX_RPC_PORT, which is {}", first, last);
  config.ports = PortRange{static_cast<std::uint16_t>(first), static_cast<std::uint16_t>(last)};
}

}  // namespace

EngineConfig mooncake_settings(const AddressEngineConfig& given) {
  constexpr int most_seconds = std::numeric_limits<int>::max();
  EngineConfig config;
  choose_address(given, config);
  if (is_set("MC_FORCE_TCP")) {
    config.transport = Transport::tcp;
  } else {
    if (is_set("MC_FORCE_HCA")) config.transport = Transport::verbs;
    choose_devices(given.devices, config);
    choose_path(config.verbs);
  }
  const std::optional<int> seconds = number_of("MC_TRANSFER_TIMEOUT", 0, most_seconds);
  // Whoever allows a transfer that long also allows its peer to stall for that long.
  config.deadlines.transfer = config.deadlines.silence =
      seconds ? std::max(std::chrono::seconds(*seconds), least_timeout) : given.timeout;
  config.deadlines.connect = std::chrono::seconds(
      number_of("MC_HANDSHAKE_CONNECT_TIMEOUT", 1, most_seconds).value_or(default_connect_seconds));
  return config;
}

std::string session_address(std::string_view session) {
  std::string text = trimmed(session);
  const std::size_t colon = text.rfind(':');
  if (text.find(':') == colon || text.starts_with('[')) return text;
  return fmt::format("[{}]{}", text.substr(0, colon), text.substr(colon));
}

}  // namespace kvferry
