// GPU memory between hosts, on the fake verbs library and the driver double.
#include <dlfcn.h>
#include <fmt/core.h>
#include <sys/socket.h>

#include <filesystem>
#include <fstream>

#include "common/bytes.hpp"
#include "common/catch.hpp"
#include "common/waiting.hpp"
#include "kvferry/batch.hpp"
#include "kvferry/gpu.hpp"
#include "rig.hpp"
#include "transport/cuda/chores.hpp"
#include "transport/cuda/gate.hpp"
#include "transport/enroll.hpp"
#include "transport/link.hpp"
#include "transport/port_pairs.hpp"
#include "transport/submit.hpp"
#include "transport/tcp/socket_pipe.hpp"

namespace kvferry::test {
namespace {

constexpr std::size_t region_bytes = 4 * mib;

template <class Function>
Function* of_double(const char* name) {
  void* const driver = dlopen(cuda::driver_library, RTLD_LAZY | RTLD_NOLOAD);
  auto* const function = reinterpret_cast<Function*>(dlsym(driver, name));
  dlclose(driver);
  return function;
}

long flushes() { return of_double<long()>("kvferry_double_flushes")(); }

struct Setup {
  FakeNic nic{};
  Transport transport = Transport::verbs;
  GpuPolicy policy = GpuPolicy::off;
  bool vmm = true;
  std::int64_t ring_budget = 64 * mib;
};

// An engine in miniature, with one region of GPU memory.
class End final : public LinkUser {
 public:
  End(const verbs::Api& api, const Setup& setup)
      : memory(setup.vmm ? allocate_gpu_memory(0, region_bytes, 2 * mib)
                         : cuda::allocate_device(cuda::open_gpu(0), region_bytes)),
        budget_(setup.ring_budget),
        side(&api, {}, kib),
        region(side.registry.add(enroll(memory.bytes().subspan(offset), side.fabric.get(), stations_))) {}

  void open(int socket, const Setup& setup) {
    Connection connection{.transport = setup.transport,
                          .messages = tcp::make_pipe(Descriptor(socket, "make a socket")),
                          .gpu_policy = setup.policy};
    if (setup.transport == Transport::verbs) {
      spin_until([&] { return side.lane->probe(); });
      connection.direct = side.lane;
      connection.staging = side.lane->staging(budget_);
    }
    link->open(std::move(connection));
    reactor_.start([](Clock::time_point) {});
  }
  void close() {
    link->close({Status::cancelled, "closed by the test"});
    link->wait_until_closed();
    reactor_.stop();
    chores_.wait();
  }

  void put(std::optional<std::uint64_t> seed) const {
    Bytes bytes(size);
    seed ? fill(bytes, *seed) : wipe(bytes);
    copy_memory(memory.bytes().subspan(offset), bytes);
  }
  [[nodiscard]] Bytes fetch() const {
    Bytes bytes(size);
    copy_memory(bytes, memory.bytes().subspan(offset));
    return bytes;
  }

  void on_message(Link&, std::span<const std::byte>) override {}
  std::optional<Outcome> on_arrival(Link&, const Arrival& arrival) override {
    ++arrivals;
    return arrival.outcome;
  }
  void on_closed(Link&, const Outcome&, bool) override {}

  // The region starts within a page, and spans two chunks.
  static constexpr std::size_t offset = 2 * mib - 100 * kib + 48;
  static constexpr std::size_t size = region_bytes - offset;
  const GpuMemory memory;

 private:
  RingBudget budget_;
  cuda::Stations stations_{8 * mib};
  cuda::Chores chores_;
  Reactor reactor_;

 public:
  Side side;
  const RegionId region;
  std::atomic<int> arrivals = 0;
  const std::shared_ptr<Link> link = std::make_shared<Link>(
      Link::Context{reactor_, side.registry, side.counters, *this, 1h, stations_, chores_}, 1, "the peer");
};

struct Ends {
  explicit Ends(const Setup& setup) : fake({setup.nic}), api(fake.api()), near(api, setup), far(api, setup) {
    near.side.lane->connect(far.side.lane->address());
    far.side.lane->connect(near.side.lane->address());
    std::array<int, 2> sockets{};
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, sockets.data()) == 0);
    near.open(sockets[0], setup);
    far.open(sockets[1], setup);
    near.put(1);
    far.put({});
  }
  Ends(const Ends&) = delete;
  Ends& operator=(const Ends&) = delete;
  ~Ends() {
    near.close();
    far.close();
  }

  [[nodiscard]] std::future<Outcome> start(Direction direction, Mark mark = {}) const {
    Batch batch;
    batch.add({near.region, End::size}, {far.region, End::size}, Copy{0, 0, End::size});
    return submit(*near.link, batch, direction, std::move(mark));
  }

  void check_write_and_read(long least_flushes = 0) const {
    long before = flushes();
    CHECK(start(Direction::write).get() == Outcome());
    CHECK(flushes() - before >= least_flushes);
    CHECK(holds(far.fetch(), 1));
    CHECK(far.arrivals == 0);
    far.put(2);
    before = flushes();
    CHECK(start(Direction::read).get() == Outcome());
    CHECK(flushes() - before >= least_flushes);
    CHECK(holds(near.fetch(), 2));
  }

  FakeVerbs fake;
  const verbs::Api api;
  End near;
  End far;
};

TEST_CASE("a NIC reaches GPU memory by dma-buf or nvidia_peermem, and its writes are flushed") {
  const bool by_dma_buf = GENERATE(true, false);
  const Ends ends({.nic = {.dma_buf = by_dma_buf, .peer_memory = !by_dma_buf}, .vmm = GENERATE(true, false)});
  CHECK_FALSE(whereabouts_of(ends.far.region).hidden_from_nic);
  ends.check_write_and_read(1);
  CHECK(ends.far.side.counters.work_requests.value() == 0);
}

TEST_CASE("bytes that could not be flushed have not landed") {
  const Ends ends({.nic = {.dma_buf = true}});
  const auto fail_flushes = of_double<void(bool)>("kvferry_double_fail_flushes");
  fail_flushes(true);
  for (const Direction direction : {Direction::write, Direction::read}) {
    const Outcome outcome = ends.start(direction).get();
    CHECK(outcome.status == Status::failed);
    CHECK(mentions(outcome.reason, "flush"));
  }
  fail_flushes(false);
  ends.check_write_and_read();
}

TEST_CASE("without GPUDirect, GPU memory is staged, with a ring or without") {
  const Ends ends({.ring_budget = GENERATE(0, 64 * mib)});
  CHECK(whereabouts_of(ends.far.region).hidden_from_nic);
  ends.check_write_and_read();
}

TEST_CASE("a NIC is kept from the old pages of a range that was remapped") {
  const Ends ends({.nic = {.dma_buf = true}});
  ends.check_write_and_read();
  const std::uint64_t requests = ends.near.side.counters.work_requests.value();
  remap(cuda::open_gpu(0), ends.far.memory.bytes().last(2 * mib));
  for (const Direction direction : {Direction::write, Direction::read}) {
    CHECK(mentions(ends.start(direction).get().reason, "remapped"));
  }
  CHECK(ends.near.side.counters.work_requests.value() == requests);
}

// Two packages, as hwloc describes them. The double's GPUs are at 1a and 2a.
std::string machine_xml() {
  const auto device = [](std::string_view bus) {
    return fmt::format(R"(<object type="PCIDev" pci_busid="0000:{}:00.0"/>)", bus);
  };
  const auto bridge = [](std::string_view type, std::string_view buses, const std::string& below) {
    return fmt::format(R"(<object type="Bridge" bridge_type="{}" bridge_pci="0000:[{}]">{}</object>)", type,
                       buses, below);
  };
  const auto object = [](std::string_view type, int index, int mask, const std::string& below = "") {
    return fmt::format(
        R"(<object type="{0}" os_index="{1}" cpuset="{2}" complete_cpuset="{2}" nodeset="{2}" )"
        R"(complete_nodeset="{2}">{3}</object>)",
        type, index, mask, below);
  };
  const auto package = [&](int index, const std::string& buses) {
    const int mask = 1 << index;
    return object("Package", index, mask,
                  object("NUMANode", index, mask) + object("PU", index, mask) + buses);
  };
  const std::string with_switch = bridge("0-1", "10-1f", bridge("1-1", "1a-1b", device("1a") + device("1b")));
  return R"(<topology version="2.0">)" +
         object("Machine", 0, 3,
                package(0, with_switch + bridge("0-1", "20-20", device("20"))) +
                    package(1, bridge("0-1", "2a-2a", device("2a")) + bridge("0-1", "30-30", device("30")))) +
         "</topology>";
}

TEST_CASE("the NIC nearest the GPU is tried first") {
  const FakeVerbs fake(
      {{.name = "same_package"}, {.name = "same_switch"}, {.name = "other_package"}, {.name = "soft"}});
  const verbs::Api api = fake.api();
  for (const auto& [nic, bus] :
       {std::pair{"same_package", "20"}, {"same_switch", "1b"}, {"other_package", "30"}}) {
    std::filesystem::create_symlink(fmt::format("../0000:{}:00.0", bus), api.kernel_devices / nic / "device");
  }
  const std::filesystem::path machine = api.kernel_devices / "soft/machine.xml";
  std::ofstream(machine) << machine_xml();
  setenv("HWLOC_XMLFILE", machine.c_str(), 1);

  Counters counters;
  cuda::Stations stations(0);
  const auto fabric = verbs::open_fabric(api, {}, counters);
  CHECK_FALSE(fabric->nearest_port());
  for (const auto& [gpu, nic] : {std::pair{0, "same_switch:1"}, {1, "other_package:1"}}) {
    enroll(allocate_gpu_memory(gpu, kib).bytes(), fabric.get(), stations);
    CHECK(fabric->port_name(fabric->nearest_port().value()) == nic);
  }

  using Pairs = std::vector<PortPair>;
  CHECK(port_pairs({2}, {2}) == Pairs{{0, 0}, {1, 1}, {0, 1}, {1, 0}});
  CHECK(port_pairs({2}, {2, 1}) == Pairs{{1, 1}, {0, 0}, {1, 0}, {0, 1}});
  CHECK(port_pairs({2, 1}, {2, 0}) == Pairs{{1, 0}, {1, 1}, {0, 0}, {0, 1}});
}

TEST_CASE("between hosts, GPUs pull through FABRIC handles") {
  const Ends ends({.transport = Transport::tcp, .policy = GENERATE(GpuPolicy::allowed, GpuPolicy::required)});
  ends.check_write_and_read();
  CHECK(ends.start(Direction::write, {.note = "done"}).get() == Outcome());
  CHECK(ends.far.arrivals == 1);
  CHECK(ends.near.side.counters.gpu_to_gpu_bytes.value() == 2 * End::size);
  CHECK(ends.far.side.counters.gpu_to_gpu_bytes.value() == End::size);
}

TEST_CASE("a link's first transfers allocate no GPU or pinned memory") {
  const Ends ends({.transport = Transport::tcp, .policy = GENERATE(GpuPolicy::off, GpuPolicy::required)});
  const auto allocations = of_double<long()>("kvferry_double_allocations");
  const long before = allocations();
  ends.check_write_and_read();
  CHECK(allocations() == before);
}

TEST_CASE("between hosts, memory without FABRIC handles is staged, unless cuda was asked for") {
  Ends({.transport = Transport::tcp, .policy = GpuPolicy::allowed, .vmm = false}).check_write_and_read();
  const Ends ends({.transport = Transport::tcp, .policy = GpuPolicy::required, .vmm = false});
  const Outcome outcome = ends.start(Direction::write).get();
  CHECK(outcome.status == Status::unavailable);
  CHECK(mentions(outcome.reason, "FABRIC"));
  CHECK(untouched(ends.far.fetch()));
}

TEST_CASE("between hosts, a source that was taken back during the pull never counts as landed") {
  Ends ends({.transport = Transport::tcp, .policy = GpuPolicy::required});
  ends.check_write_and_read();
  Gate gate(incoming_stream(ends.far.side.registry, ends.far.region));
  std::future<Outcome> write = ends.start(Direction::write, {.note = "done"});
  CHECK(write.wait_for(50ms) == std::future_status::timeout);
  ends.near.side.registry.remove(ends.near.region);
  gate.open();
  CHECK(write.get().status == Status::cancelled);
  CHECK(ends.far.arrivals == 0);
}

}  // namespace
}  // namespace kvferry::test
