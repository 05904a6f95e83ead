#include "kit/options.hpp"

#include <algorithm>
#include <limits>
#include <sstream>

namespace kvferry::tools {
namespace {

std::vector<std::string> parse_devices(const std::string& text) {
  std::vector<std::string> devices;
  std::istringstream list(text);
  for (std::string device; std::getline(list, device, ',');) {
    if (!trim(device).empty()) devices.emplace_back(trim(device));
  }
  if (devices.empty()) throw bad_input("'{}' names no device; write mlx5_0 or mlx5_0:1,mlx5_1:1", text);
  return devices;
}

Flags verbs_flags(VerbsConfig& verbs) {
  const auto setting = [](const char* name, const char* help, int& target, int least, int most) {
    return Flag{name, "N", help, into(target, between(least, most)), std::to_string(target)};
  };
  Flags flags = {
      {"--devices", "LIST", "RDMA devices, such as mlx5_0,mlx5_1:1 (default: every active port)",
       into(verbs.devices, parse_devices)},
      {"--gid-index", "N", "GID table entry (default: a routable RoCE v2 one)",
       into(verbs.gid_index, between(0, 255))},
      setting("--traffic-class", "RoCE traffic class", verbs.traffic_class, 0, 255),
      setting("--service-level", "InfiniBand service level", verbs.service_level, 0, 15),
      setting("--pkey-index", "P_Key table entry", verbs.pkey_index, 0, 65535),
      setting("--queue-pairs", "Queue pairs for each peer", verbs.queue_pairs, 1, 64),
      setting("--ack-timeout", "One try lasts 4.096 us x 2^N", verbs.ack_timeout, 0, 31),
      setting("--pack-threshold", "Pack pieces of up to N bytes; 0 for none", verbs.pack_threshold, 0,
              1 << 20),
      setting("--max-mtu", "The largest MTU to use", verbs.max_mtu, 256, 4096),
  };
  for (Flag& flag : flags) flag.group = "Verbs";
  return flags;
}

// What a child's engine takes over unchanged.
Flags inherited_flags(EngineConfig& engine) {
  return joined<Flags>(
      {{"--transport", "NAME", "auto, verbs, tcp, shm or cuda; a named one never falls back",
        into(engine.transport, parse_transport), "auto"},
       {"--ports", "FIRST-LAST", "Where to look for a free port", into(engine.ports, parse_ports)}},
      verbs_flags(engine.verbs));
}

}  // namespace

Flags run_flags(RunOptions& options, const std::string& default_timeout) {
  EngineConfig& engine = options.engine;
  return joined<Flags>(
      {{"--json", "", "Report in JSON", into(options.json)},
       {"--timeout", "SECONDS", "Limit for the whole command", into(options.timeout, parse_seconds),
        default_timeout},
       {"--listen", "HOST[:PORT]", "Where the engine listens; port 0 takes a free one", into(engine.listen),
        engine.listen},
       {"--advertise", "HOST[:PORT]", "What peers dial, if not that address", into(engine.advertise)}},
      inherited_flags(engine));
}

EngineConfig engine_config(const RunOptions& options, const Deadline& deadline) {
  EngineConfig config = options.engine;
  Deadlines& deadlines = config.deadlines;
  deadlines.space = deadlines.peer = deadlines.transfer = deadline.remaining();
  deadlines.connect = std::min(deadlines.connect, deadlines.peer);
  return config;
}

Arguments child_arguments(const RunOptions& options, const Given& given, const Deadline& deadline) {
  EngineConfig unused;
  Arguments arguments = joined(repeated(inherited_flags(unused), given),
                               {"--timeout", std::to_string(seconds_in(deadline.remaining())), "--listen",
                                any_port_of(options.engine.listen)});
  if (options.engine.advertise.empty()) return arguments;
  return joined(arguments, {"--advertise", any_port_of(options.engine.advertise)});
}

Flags room_flags(RoomOptions& options) {
  return {
      required({"--bootstrap", "URL", "The bootstrap server, such as http://127.0.0.1:8998",
                into(options.bootstrap)}),
      required({"--room", "N", "The handoff's id: the same on both sides, and used once",
                into(options.room, between<RoomId>(0, std::numeric_limits<RoomId>::max()))}),
      {"--model", "ID", "A model id, which must be the same on both sides", into(options.model)},
  };
}

Flags shape_flags(Shape& shape, const std::optional<Shape>& defaults) {
  const Shape preset = defaults.value_or(Shape{});
  Flags flags = {
      {"--rows", "R", "Rows of a whole item", into(shape.rows, between<std::uint64_t>(1, max_rows)),
       std::to_string(preset.rows)},
      {"--hidden", "H", "Elements in a row", into(shape.hidden, between<std::uint32_t>(1, max_hidden)),
       std::to_string(preset.hidden)},
      {"--dtype", "TYPE", "Element type, such as bf16, f16 or f32", into(shape.dtype, parse_dtype),
       std::string(to_string(preset.dtype))},
  };
  if (defaults) return flags;
  for (Flag& flag : flags) {
    flag.preset.clear();
    flag.required = true;
  }
  return flags;
}

}  // namespace kvferry::tools
