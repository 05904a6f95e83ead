// The C++ half of python_overhead.py. For each name on standard input, it prints the nanoseconds of one call.
#include <chrono>
#include <functional>
#include <iostream>
#include <map>
#include <numeric>

#include "kvferry/kvferry.hpp"

namespace {

using namespace kvferry;

constexpr RoomId calls = 500;

double time_each(auto call) {
  const auto start = std::chrono::steady_clock::now();
  for (RoomId i = 0; i < calls; ++i) call(i);
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / calls;
}

struct Bench {
  double write() {
    const Peer peer = engine.peer(engine.address());
    Batch batch;
    batch.add(source, peer.region("pool"), Copy{0, 0, 4096});
    return time_each([&](RoomId) {
      if (const Outcome outcome = peer.write(batch); !outcome.landed()) throw Error(outcome);
    });
  }

  double send_rows() {
    EmbeddingSender sender(engine, {.bootstrap = server.url()});
    for (RoomId room = 0; room < calls; ++room) std::ignore = sender.begin(room);
    return time_each([&](RoomId room) {
      sender.send({.room = room, .source = source, .rows = 8, .hidden = 512, .dtype = DType::uint8});
    });
  }

  double send_pages() {
    KvLayout layout{.total_layers = 1, .end_layer = 1};
    const LocalRegion region = source;
    layout.cache = arranged({.dtype = DType::uint8, .head_size = 64, .pages = 64}, layout,
                            KvOrder::token_major, KvPacking::single, {&region, 1});
    KvSender sender(engine, {.bootstrap = server.url(), .layout = layout});
    for (RoomId room = 0; room < calls; ++room) std::ignore = sender.begin(room);
    std::vector<std::uint32_t> pages(16);
    std::iota(pages.begin(), pages.end(), 0);
    return time_each([&](RoomId room) { sender.send({.room = room, .pages = {.cache = {pages}}}); });
  }

  double poll_and_settle() {
    EmbeddingReceiver receiver(engine, {.pool = {pool, 512}, .hidden = 512, .dtype = DType::uint8});
    for (RoomId room = 0; room < 8; ++room) {
      const EmbeddingItem item{.bootstrap = server.url(), .room = calls + ++last_room, .rows = 1};
      receiver.stage(room, {&item, 1});
    }
    return time_each([&](RoomId) { std::ignore = receiver.settle(receiver.poll()); });
  }

  double add_spans() {
    const std::vector<Copy> copies(1000, Copy{1000, 1000, 1000});
    return time_each([&](RoomId) { Batch().add(source, {.id = pool.id(), .size = pool.size()}, copies); });
  }

  BootstrapServer server{{.listen = "127.0.0.1:0", .embedded = true}};
  Engine engine;
  Region source = engine.allocate(4096);
  Region pool = engine.allocate(4096, "pool");
  RoomId last_room = 0;
};

}  // namespace

int main() try {
  const std::map<std::string, double (Bench::*)()> cases{{"write", &Bench::write},
                                                         {"send_rows", &Bench::send_rows},
                                                         {"send_pages", &Bench::send_pages},
                                                         {"poll_and_settle", &Bench::poll_and_settle},
                                                         {"add_spans", &Bench::add_spans}};
  Bench bench;
  for (std::string name; std::cin >> name;)
    std::cout << std::invoke(cases.at(name), bench) << '\n' << std::flush;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
