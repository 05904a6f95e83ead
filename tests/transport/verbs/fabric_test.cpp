// Finding ports, addressing them and registering memory.
#include <arpa/inet.h>
#include <sys/resource.h>

#include <cerrno>
#include <cstring>
#include <set>

#include "common/catch.hpp"
#include "rig.hpp"
#include "transport/verbs/endpoint.hpp"

namespace kvferry::test {
namespace {

Counters counters;

std::unique_ptr<Fabric> open(const FakeVerbs& fake, const VerbsConfig& config = {}) {
  return verbs::open_fabric(fake.api(), config, counters);
}

Outcome refusal(const std::vector<FakeNic>& nics, const VerbsConfig& config = {}) {
  const FakeVerbs fake(nics);
  return thrown_by([&] { open(fake, config); });
}

void check_is(const Outcome& outcome, Status status, const std::vector<std::string>& parts) {
  CAPTURE(outcome);
  CHECK(outcome.status == status);
  for (const std::string& part : parts) CHECK(mentions(outcome.reason, part));
}

std::vector<std::string> port_names(const FakeVerbs& fake, const VerbsConfig& config = {}) {
  const auto fabric = open(fake, config);
  std::vector<std::string> names(fabric->port_count());
  for (std::size_t port = 0; port < names.size(); ++port) names[port] = fabric->port_name(port);
  return names;
}

// What the first queue pair on `near` is given when it connects to `far`.
ibv_qp_attr connected(FakeNic near, FakeNic far, VerbsConfig config = {}) {
  near.name = "near";
  far.name = "far";
  config.devices = {"near"};
  FakeVerbs fake({near, far});
  const Rig rig(&fake, {.near = config, .far = {.devices = {"far"}}, .bytes = kib});
  return fake.record().connected.front();
}

int chosen_gid(const std::vector<FakeGid>& gids, const VerbsConfig& config = {}) {
  const FakeVerbs fake({{.gids = gids}});
  return verbs::decode_endpoint(open(fake, config)->make_lane(0)->address()).gid_index;
}

FakeNic infiniband(std::uint16_t lid, const std::string& gid, std::uint8_t flags = 0) {
  return {.link_layer = IBV_LINK_LAYER_INFINIBAND, .flags = flags, .lid = lid, .gids = {{gid, "IB/RoCE v1"}}};
}

std::string destination(const ibv_qp_attr& attributes) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  return inet_ntop(AF_INET6, attributes.ah_attr.grh.dgid.raw, text.data(), text.size());
}

TEST_CASE("each reason for having no RDMA is told apart") {
  check_is(thrown_by([] { verbs::load_api("libibverbs-absent.so.1"); }), Status::unavailable,
           {"cannot load libibverbs-absent.so.1"});
  check_is(refusal({}), Status::unavailable, {"no RDMA device"});
  check_is(refusal({{.has_provider = false}}), Status::unavailable, {"nic0", "no provider"});
  check_is(refusal({{}, {.name = "nic1", .has_provider = false}}, {.devices = {"nic1"}}), Status::unavailable,
           {"nic1", "no provider"});
  check_is(refusal({{.state = IBV_PORT_DOWN}}), Status::unavailable, {"nic0:1 is not active"});
  check_is(refusal({{.has_rc = false}}), Status::unavailable, {"nic0", "(RC)"});
  check_is(refusal({{.transport = IBV_TRANSPORT_UNSPECIFIED}}), Status::unavailable, {"nic0", "(RC)"});
  check_is(refusal({{.gids = {{"::"}}}}), Status::unavailable, {"nic0:1", "no usable GID"});
  check_is(refusal({{}}, {.devices = {"nic0", "mlx5_9"}}), Status::invalid_argument, {"mlx5_9", "has nic0"});
  check_is(refusal({{}}, {.devices = {"nic0:2"}}), Status::invalid_argument, {"no port 2"});
}

TEST_CASE("a setting out of range is refused by name") {
  const std::vector<std::pair<VerbsConfig, std::string>> cases{
      {{.gid_index = -1}, "gid_index"},           {{.gid_index = 256}, "gid_index"},
      {{.traffic_class = 256}, "traffic_class"},  {{.service_level = 16}, "service_level"},
      {{.pkey_index = -1}, "pkey_index"},         {{.pkey_index = 4}, "pkey_index"},
      {{.queue_pairs = 0}, "queue_pairs"},        {{.queue_pairs = 17}, "queue_pairs"},
      {{.ack_timeout = 0}, "ack_timeout"},        {{.ack_timeout = 32}, "ack_timeout"},
      {{.devices = {"nic0:"}}, "NAME:PORT"},      {{.devices = {"nic0:1x"}}, "NAME:PORT"},
      {{.pack_threshold = -1}, "pack_threshold"}, {{.devices = {""}}, "NAME:PORT"}};
  for (const auto& [config, name] : cases) check_is(refusal({{}}, config), Status::invalid_argument, {name});
}

TEST_CASE("ports come by name, or as the settings list them") {
  const FakeVerbs fake({{.name = "b", .ports = 2}, {.name = "down", .state = IBV_PORT_DOWN}, {.name = "a"}});
  CHECK(port_names(fake) == std::vector<std::string>{"a:1", "b:1", "b:2"});
  CHECK(port_names(fake, {.devices = {" B:2 ", "a", "down", "a:1"}}) ==
        std::vector<std::string>{"b:2", "a:1"});
}

TEST_CASE("a failed ibv_fork_init is survived") {
  FakeVerbs fake;
  fake.faults().fork_init = EINVAL;
  CHECK(open(fake)->port_count() == 1);
}

TEST_CASE("the most routable GID is chosen") {
  const FakeGid local_v1{"fe80::1", "IB/RoCE v1"};
  const FakeGid local{"fe80::1"};
  const FakeGid ipv4_v1{"::ffff:10.1.2.3", "IB/RoCE v1"};
  const FakeGid ipv4{"::ffff:10.1.2.3"};
  const FakeGid unique_local{"fd12:3456::7"};
  const FakeGid docker{"::ffff:172.17.0.1", "RoCE v2", "docker0"};
  CHECK(chosen_gid({local_v1, local, ipv4_v1, ipv4}) == 3);
  CHECK(chosen_gid({local, unique_local, ipv4, ipv4}) == 2);
  CHECK(chosen_gid({local, unique_local}) == 1);
  CHECK(chosen_gid({local, docker, unique_local}) == 2);
  CHECK(chosen_gid({{"::ffff:169.254.0.9"}, {"::"}, ipv4}) == 2);
  CHECK(chosen_gid({local, {"::ffff:10.9.9.9", ""}, ipv4}) == 2);
  CHECK(chosen_gid({local_v1, local}) == 1);
  CHECK(chosen_gid({local_v1, local, ipv4_v1, ipv4}, {.gid_index = 0}) == 0);
  check_is(refusal({{}}, {.gid_index = 5}), Status::invalid_argument, {"nic0:1", "index 5"});
  check_is(refusal({{}}, {.gid_index = 200}), Status::invalid_argument, {"nic0:1", "index 200"});
}

TEST_CASE("the settings reach the queue pair") {
  const ibv_qp_attr got =
      connected({}, {.reads = 4, .gids = {{"::ffff:10.0.0.2"}}},
                {.traffic_class = 106, .service_level = 3, .pkey_index = 2, .ack_timeout = 20});
  CHECK(got.ah_attr.is_global == 1);
  CHECK(destination(got) == "::ffff:10.0.0.2");
  CHECK(got.ah_attr.grh.sgid_index == 1);
  CHECK(got.ah_attr.grh.hop_limit == 255);
  CHECK(got.ah_attr.grh.traffic_class == 106);
  CHECK(got.ah_attr.sl == 3);
  CHECK(got.pkey_index == 2);
  CHECK(got.timeout == 20);
  CHECK(got.retry_cnt == 6);
  CHECK(got.max_rd_atomic == 4);
}

TEST_CASE("a path has the smaller MTU of its two ends") {
  CHECK(connected({.mtu = IBV_MTU_1024}, {}).path_mtu == IBV_MTU_1024);
  CHECK(connected({}, {}, {.max_mtu = 1500}).path_mtu == IBV_MTU_1024);
  CHECK(connected({}, {.mtu = IBV_MTU_2048}).path_mtu == IBV_MTU_2048);
}

TEST_CASE("InfiniBand is addressed by LID, with a GRH only where it is needed") {
  const ibv_qp_attr plain = connected(infiniband(5, "fe80::5"), infiniband(9, "fe80::9"));
  CHECK(plain.ah_attr.dlid == 9);
  CHECK(plain.ah_attr.is_global == 0);

  const ibv_qp_attr routed = connected(infiniband(5, "fec0:0:0:1::5"), infiniband(9, "fec0:0:0:2::9"));
  CHECK(routed.ah_attr.is_global == 1);
  CHECK(destination(routed) == "fec0:0:0:2::9");

  const FakeNic demanding = infiniband(9, "fe80::9", IBV_QPF_GRH_REQUIRED);
  CHECK(connected(infiniband(5, "fe80::5"), demanding).ah_attr.is_global == 1);
  CHECK(connected(demanding, infiniband(5, "fe80::5")).ah_attr.is_global == 1);
}

TEST_CASE("ports on different kinds of network are refused") {
  check_is(thrown_by([] { connected({}, infiniband(9, "fe80::9")); }), Status::unavailable,
           {"RoCE", "InfiniBand"});
  check_is(thrown_by([] { connected({}, {.gids = {{"fd00::2"}}}); }), Status::unavailable,
           {"10.0.0.1", "fd00::2"});
}

TEST_CASE("the ends use the smaller number of queue pairs, each with its own first packet") {
  FakeVerbs fake;
  const Rig rig(&fake, {.near = {.queue_pairs = 8}, .far = {.queue_pairs = 4}, .bytes = kib});
  std::set<std::uint32_t> first_packets;
  for (const ibv_qp_attr& attributes : fake.record().connected) first_packets.insert(attributes.sq_psn);
  CHECK(fake.record().connected.size() == 2 * (4 + 1));  // With the staging queue pair.
  CHECK(first_packets.size() >= 6);
}

TEST_CASE("a connection that times out is tried again, and then explained") {
  FakeVerbs fake;
  fake.faults().connect_timeouts = 2;
  CHECK(thrown_by([&] { const Rig rig(&fake, {.bytes = kib}); }).landed());
  fake.faults().connect_timeouts = 3;
  check_is(thrown_by([&] { const Rig rig(&fake, {.bytes = kib}); }), Status::peer_lost,
           {"nic0:1", "not joined"});
}

TEST_CASE("a probe fails when the path carries nothing") {
  const FakeVerbs fake;
  Rig rig(&fake, {.bytes = kib, .started = false});
  rig.far.lane.reset();
  check_is(thrown_by([&] { rig.near.lane->probe(); }), Status::peer_lost, {"nic0:1", "does not answer"});
}

TEST_CASE("a malformed address is refused") {
  const FakeVerbs fake;
  const auto lane = open(fake)->make_lane(0);
  const auto changed = [&](const std::string& from, const std::string& to) {
    std::string text = lane->address();
    return text.replace(text.find(from), from.size(), to);
  };
  for (const std::string& text :
       {std::string(), std::string("[1]"), std::string(100'000, '['), changed("\"mtu\":5", "\"mtu\":9"),
        changed("\"lid\":0", "\"lid\":-1"), changed("\"lid\":0", "\"lid\":65536"),
        changed("::ffff", "nonsense"), changed("\"number\":", "\"number\":99999999"),
        changed("\"queue_pairs\"", "\"queue_pairs\":[],\"x\"")}) {
    check_is(thrown_by([&] { lane->connect(text); }), Status::mismatch, {"the peer's RDMA address"});
  }
  CHECK(thrown_by([&] { lane->connect(changed("{", "{\"from_a_newer_release\":1,")); }).landed());
}

TEST_CASE("memory is registered once on each device, relaxed where that is offered") {
  FakeVerbs fake({{.name = "a", .ports = 2}, {.name = "b"}});
  verbs::Api api = fake.api();
  const bool offered = GENERATE(true, false);
  if (!offered) api.reg_mr_iova2 = nullptr;
  std::vector<std::byte> memory(kib);
  const auto keys = verbs::open_fabric(api, {}, counters)->enroll(memory);  // They outlive the fabric.
  REQUIRE(keys->remote.size() == 3);
  CHECK(keys->remote[0] == keys->remote[1]);
  CHECK(keys->remote[0] != keys->remote[2]);
  REQUIRE(fake.record().access.size() == 2);
  CHECK(((fake.record().access[0] & IBV_ACCESS_RELAXED_ORDERING) != 0) == offered);
}

TEST_CASE("a failed registration says why and leaves nothing registered") {
  FakeVerbs fake({{.name = "a"}, {.name = "b", .max_region = 8 * kib}});
  const auto fabric = open(fake);
  const int objects = fake.record().live_objects;
  std::vector<std::byte> memory(8 * kib + 1);
  const auto enroll = [&](std::size_t size) {
    return thrown_by([&] { fabric->enroll({memory.data(), size}); });
  };
  CHECK(enroll(0).landed());
  check_is(enroll(8193), Status::too_large, {"8193 bytes on b", "8192", "max_mr_size"});

  fake.nic(1).registration_error = EFAULT;
  check_is(enroll(5000), Status::invalid_argument, {"read-only"});

  rlimit limit{};
  REQUIRE(getrlimit(RLIMIT_MEMLOCK, &limit) == 0);
  limit.rlim_cur = 0;
  REQUIRE(setrlimit(RLIMIT_MEMLOCK, &limit) == 0);
  fake.nic(1).registration_error = ENOMEM;
  const std::string raised =
      limit.rlim_max == RLIM_INFINITY
          ? "unlimited"
          : std::to_string(limit.rlim_max) + " bytes for all registrations and queues together: raise it";
  check_is(enroll(5000), Status::failed, {"5000 bytes on b", "(RLIMIT_MEMLOCK) is " + raised});
  CHECK(fake.record().live_objects == objects);
}

}  // namespace
}  // namespace kvferry::test
