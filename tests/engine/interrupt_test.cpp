// What a binding needs: waits that end early, and closing what another thread is using.
#include <poll.h>

#include <future>

#include "engine/cluster.hpp"

namespace kvferry::test {
namespace {

constexpr std::chrono::hours very_long{1};

TEST_CASE("an interrupted wait leaves its room open, and closing ends it") {
  const BootstrapServer server({.listen = "127.0.0.1:0"});
  Engine engine;
  EmbeddingSender sender(engine, {.bootstrap = server.url()});
  REQUIRE(sender.begin(1));
  {
    int questions = 0;
    const Interruptible interruptible([&] { return ++questions == 2; });
    CHECK_FALSE(sender.wait(very_long));
    CHECK(engine.notifications(very_long).empty());
    CHECK(questions == 2);
  }
  CHECK(sender.open_rooms().size() == 1);

  auto waiting = std::async(std::launch::async, [&] { return sender.wait(very_long); });
  auto closing = std::async(std::launch::async, [&] { sender.close(); });
  sender.close();
  closing.get();
  CHECK(waiting.get());
  CHECK(sender.concluded().at(0).outcome.status == Status::cancelled);
}

TEST_CASE("an interrupted group does not form") {
  const BootstrapServer server({.listen = "127.0.0.1:0"});
  Engine engine;
  const Interruptible at_once([] { return true; });
  Outcome outcome;
  try {
    const Group group(engine, {.bootstrap = server.url(), .name = "node", .size = 2});
  } catch (const Error& error) {
    outcome = error.outcome();
  }
  CHECK(ended_as(outcome, Status::cancelled, {"interrupted"}));
}

TEST_CASE("completions call back, and an engine can be closed while others write") {
  Engine engine;
  std::shared_ptr<void> mapping;
  Region region = engine.allocate(128, "pool", mapping);
  const std::span<std::byte> bytes = region.bytes();
  const Peer peer = engine.peer(engine.address());
  Batch batch;
  batch.add(region, peer.region("pool"), Copy{0, 64, 64});
  bytes[0] = std::byte{7};

  const Completion completion = peer.start_write(batch, {.notification = "done"});
  const auto called = std::make_shared<std::promise<void>>();
  completion.then([called] { called->set_value(); });
  called->get_future().wait();
  CHECK(completion.wait(std::chrono::milliseconds(0)) == Outcome());
  pollfd notified{engine.notification_descriptor(), POLLIN, 0};
  CHECK(poll(&notified, 1, 60'000) == 1);

  auto writing = std::async(std::launch::async, [&] {
    while (peer.write(batch).landed()) continue;
  });
  auto closing = std::async(std::launch::async, [&] { engine.close(); });
  engine.close();
  closing.get();
  writing.get();
  CHECK(peer.write(batch).status == Status::cancelled);
  region.reset();
  CHECK(bytes[0] == std::byte{7});
}

}  // namespace
}  // namespace kvferry::test
