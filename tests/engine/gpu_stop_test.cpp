// Stopping a transfer whose kernels wait on a busy GPU.
#include <dlfcn.h>

#include "common/catch.hpp"
#include "engine/gpu_node.hpp"

namespace kvferry::test {
namespace {

constexpr std::uint32_t hidden = 1024;
constexpr std::uint64_t rows = 64;
constexpr std::uint64_t slot_bytes = rows * hidden * 2;
constexpr RoomId room = 1;

constexpr Plan on_host{Plan::pair(host, host), Shape::tiny};

// Waits until work is queued behind the node's gate. False if the driver cannot say.
bool wait_until_held_up(Node& node) {
  const auto queued = [](NodeState& state) {
    void* const driver = dlopen(cuda::driver_library, RTLD_LAZY | RTLD_NOLOAD);
    const auto count = reinterpret_cast<long (*)(CUstream)>(dlsym(driver, "kvferry_double_queued"));
    dlclose(driver);
    return count != nullptr ? count(state.gate->stream().handle()) : -1;
  };
  if (node.call(queued) < 0) {
    WARN("skipped: only the double says what a stream has queued");
    return false;
  }
  // The gate, and the event that finding its stream recorded, are at most two. A launch adds at least two.
  REQUIRE(eventually([&] { return node.call(queued) > 2; }));
  return true;
}

struct Room {
  explicit Room(Transport transport) : encoder(transport), prefill(transport) {}

  void start() {
    const std::string url = encoder.call([](NodeState& state) {
      state.server.emplace(BootstrapConfig{.listen = "127.0.0.1:0", .embedded = true});
      state.sender.emplace(*state.engine, SenderConfig{state.server->url()});
      std::ignore = state.sender->begin(room);
      state.sender->send({.room = room, .source = state.pools[block].region, .rows = rows, .hidden = hidden});
      return state.server->url();
    });
    prefill.call(
        [](NodeState& state, const std::string& server) {
          state.receiver.emplace(
              *state.engine,
              EmbeddingReceiverConfig{.pool = {state.pools[vmm].region, slot_bytes}, .hidden = hidden});
          const EmbeddingItem item{0, server, room, rows};
          state.receiver->stage(room, {&item, 1});
        },
        url);
  }

  void cancel() {
    prefill.call([](NodeState& state) { state.receiver->cancel(room); });
  }
  std::uint32_t held_slots() {
    return prefill.call([](NodeState& state) { return state.receiver->slots().held; });
  }
  bool sender_concludes(std::chrono::milliseconds timeout) {
    return encoder.call([timeout](NodeState& state) { return state.sender->wait(timeout); });
  }

  Node encoder;
  Node prefill;
};

TEST_CASE("a cancelled room's slot is held until its kernels end, and the engine goes on") {
  Room test(GENERATE(Transport::tcp, Transport::shm, Transport::cuda));
  test.prefill.hold_incoming();
  test.start();
  if (!wait_until_held_up(test.prefill)) return;
  test.cancel();
  CHECK(test.sender_concludes(patience));
  CHECK(test.encoder.write(test.prefill, on_host) == Outcome());
  CHECK(test.held_slots() == 1);
  test.prefill.open_gate();
  CHECK(eventually([&] { return test.held_slots() == 0; }));
}

TEST_CASE("a stopped room's source is held until its kernels end, and the engine goes on") {
  Room test(GENERATE(Transport::tcp, Transport::shm));
  test.encoder.call([](NodeState& state) { state.hold(&cuda::Station::outgoing); });
  test.start();
  if (!wait_until_held_up(test.encoder)) return;
  test.encoder.call([](NodeState& state) { state.sender->fail(room, "the request was dropped"); });
  CHECK_FALSE(test.sender_concludes(50ms));
  CHECK(test.encoder.write(test.prefill, on_host) == Outcome());
  CHECK_FALSE(test.sender_concludes(0ms));
  test.encoder.open_gate();
  CHECK(test.sender_concludes(patience));
}

TEST_CASE("a dead peer's read is held until its kernels end, and the engine goes on") {
  const Transport transport = GENERATE(Transport::tcp, Transport::cuda);
  Node source(transport);
  Node reader(transport);
  Node other(transport);
  reader.hold_incoming();
  reader.start(source, {Plan::pair(vmm, block)}, true);
  if (!wait_until_held_up(reader)) return;
  source.kill();
  CHECK(other.write(reader, on_host) == Outcome());
  CHECK_FALSE(reader.call([](NodeState& state) { return static_cast<bool>(state.moving->poll()); }));
  reader.open_gate();
  CHECK(reader.finish().status == Status::peer_lost);
}

}  // namespace
}  // namespace kvferry::test
