#include <arpa/inet.h>
#include <poll.h>

#include <cstdio>

#include "engine/cluster.hpp"

namespace kvferry::test {
namespace {

constexpr std::size_t region_bytes = 4 << 20;

struct TargetState {
  std::optional<Engine> engine;
  std::optional<Buffer> buffer;
};

class Target : public Actor<TargetState> {
 public:
  Target() : Actor(Where::own_process) {}

  void start(Transport transport, const std::string& listen = "127.0.0.1:0") {
    address = call(
        [transport](TargetState& state, const std::string& where) {
          state.buffer.emplace(state.engine.emplace(EngineConfig{.listen = where, .transport = transport}),
                               region_bytes, false, "pool");
          return state.engine->address();
        },
        listen);
  }
  bool has(std::uint64_t seed) {
    return call([seed](TargetState& state) { return holds(state.buffer->region.bytes(), seed); });
  }
  bool is_untouched() {
    return call([](TargetState& state) { return untouched(state.buffer->region.bytes()); });
  }
  std::uint64_t refused_connections() {
    return call([](TargetState& state) { return state.engine->stats().refused_connections; });
  }

  std::string address;
};

struct Initiator {
  Initiator(const EngineConfig& config, const std::string& target, bool allocated = false)
      : engine(config), buffer(engine, region_bytes, allocated), peer(engine.peer(target)) {
    fill(buffer.region.bytes(), 1);
  }

  [[nodiscard]] Batch first(std::uint64_t bytes = region_bytes) const {
    return Batch().add(buffer.region, peer.region("pool"), {0, 0, bytes});
  }

  Engine engine;
  Buffer buffer;
  Peer peer;
};

class Socket {
 public:
  explicit Socket(int number) : number_(number) {}
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket() { close(number_); }

  static Socket to(const std::string& address) {
    const int number = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in where = loopback(std::stoi(address.substr(address.rfind(':') + 1)));
    REQUIRE(connect(number, reinterpret_cast<sockaddr*>(&where), sizeof where) == 0);
    return Socket(number);
  }
  static sockaddr_in loopback(int port) { return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}}; }

  void put(const std::string& text) const { ::send(number_, text.data(), text.size(), MSG_NOSIGNAL); }
  /// Empty once the other end has closed.
  [[nodiscard]] std::string take() const {
    std::string text(4096, '\0');
    text.resize(std::max<ssize_t>(recv(number_, text.data(), text.size(), 0), 0));
    return text;
  }
  [[nodiscard]] std::string take_until_closed() const {
    std::string all;
    for (std::string part = take(); !part.empty(); part = take()) all += part;
    return all;
  }
  [[nodiscard]] int number() const { return number_; }

 private:
  int number_;
};

TEST_CASE("write, read and notify, while the target calls nothing", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  Target target;
  target.start(transport);
  Initiator ours({.transport = transport}, target.address, GENERATE(false, true));
  const Batch batch = ours.first();
  CHECK(ours.peer.transport() == transport);
  CHECK(ours.engine.links().at(0).transport == transport);

  CHECK(ours.peer.write(batch, {.notification = "done"}) == Outcome());
  CHECK(target.call([](TargetState& state) {
    const Notification notification = state.engine->notifications().at(0);
    return notification.peer + " " + notification.text;
  }) == ours.engine.address() + " done");
  CHECK(target.has(1));

  wipe(ours.buffer.region.bytes());
  const Completion reading = ours.peer.start_read(batch);
  CHECK(reading.wait() == Outcome());
  CHECK(reading.poll() == Outcome());
  CHECK(holds(ours.buffer.region.bytes(), 1));
  CHECK(ours.engine.stats().bytes_read == region_bytes);
  CHECK((ours.engine.stats().work_requests > 0) == (transport == Transport::verbs));

  CHECK(ours.peer.write(Batch()) == Outcome());
  CHECK(ended_as(ours.peer.write(batch, {.notification = std::string(1025, 'x')}), Status::invalid_argument,
                 {"1024"}));
  CHECK(ended_as(thrown_by([&] { return ours.peer.region("other"); }), Status::out_of_bounds, {"'other'"}));
}

TEST_CASE("scattered 64-byte pieces are in place when a write returns", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  Target target;
  target.start(transport);
  Initiator ours({.transport = transport}, target.address);
  constexpr std::uint64_t large = 2560 << 10;
  constexpr std::uint64_t small = 32;
  Batch batch = ours.first(large);
  const RemoteRegion pool = ours.peer.region("pool");
  for (std::uint64_t i = small; i-- > 0;)
    batch.add(ours.buffer.region, pool, {large + i * 64, large + i * 64, 64});
  for (std::uint64_t round = 0; round < 400; ++round) {
    fill(ours.buffer.region.bytes().first(large + small * 64), round);
    REQUIRE(ours.peer.write(batch) == Outcome());
    REQUIRE(target.call([round](TargetState& state) {
      return holds(state.buffer->region.bytes().first(large + small * 64), round);
    }));
  }
}

TEST_CASE("a write that timed out does not land when its paused target resumes") {
  const Transport transport = GENERATE(Transport::tcp, Transport::shm);
  const std::uint64_t bytes = GENERATE(std::uint64_t{64}, region_bytes);
  Target target;
  target.start(transport);
  Initiator ours({.transport = transport}, target.address, GENERATE(false, true));
  const Batch batch = ours.first(bytes);
  target.pause();
  CHECK(ended_as(ours.peer.write(batch, {.timeout = 100ms}), Status::timed_out, {target.address.c_str()}));
  target.resume();

  CHECK(ours.peer.write(Batch(), {.notification = "on a new link, after the old one's fence"}) == Outcome());
  CHECK(target.is_untouched());
}

TEST_CASE("a target that restarts on its port is a new peer, and just works", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  Target first;
  Target second;
  first.start(transport);
  Initiator ours({.transport = transport}, first.address);
  const Batch stale = ours.first();
  first.kill();
  CHECK(ended_as(ours.peer.write(stale), Status::peer_lost, {first.address.c_str()}));

  second.start(transport, first.address);
  CHECK(ended_as(ours.peer.write(stale), Status::out_of_bounds));
  CHECK(second.is_untouched());
  CHECK(ours.peer.write(ours.first()) == Outcome());
  CHECK(second.has(1));
}

TEST_CASE("closing an engine ends its transfers to a paused peer", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  Target target;
  target.start(transport);
  std::optional<Initiator> ours(std::in_place, EngineConfig{.transport = transport}, target.address);
  const Batch batch = ours->first(1 << 20);
  const Peer peer = ours->peer;
  target.pause();
  std::vector<Completion> open;
  while (open.size() < 100)
    open.push_back(peer.start_write(batch, {.notification = "needs the target's word"}));
  const Buffer outlives_the_engine = std::move(ours->buffer);
  ours.reset();
  for (const Completion& write : open) CHECK(ended_as(write.poll().value(), Status::cancelled));
  CHECK_FALSE(peer.write(batch).landed());
}

TEST_CASE("an engine with another secret can neither look, write nor read", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  Target target;
  target.start(transport);
  const Initiator trusted({.transport = transport}, target.address);
  Initiator stranger({.transport = transport, .secret = "a guess"}, target.address);
  const Batch batch = Batch().add(stranger.buffer.region, trusted.peer.region("pool"), {0, 0, 64});

  CHECK(ended_as(thrown_by([&] { return stranger.peer.regions(); }), Status::unauthorized,
                 {"KVFERRY_SECRET ", "KVFERRY_SECRET_FILE"}));
  CHECK(ended_as(stranger.peer.write(batch), Status::unauthorized));
  CHECK(ended_as(stranger.peer.read(batch), Status::unauthorized));
  CHECK(target.refused_connections() == 3);
  CHECK(target.is_untouched());
  CHECK(holds(stranger.buffer.region.bytes(), 1));
}

TEST_CASE("the secret is neither sent nor logged, and a recorded handshake cannot be replayed") {
  const std::string secret = "correct horse battery staple";
  std::FILE* log = std::tmpfile();
  const Socket real_stderr(dup(STDERR_FILENO));
  dup2(fileno(log), STDERR_FILENO);
  const Engine target({.secret = secret});
  Engine dialer({.secret = secret});

  const Socket listener(socket(AF_INET, SOCK_STREAM, 0));
  sockaddr_in where = Socket::loopback(0);
  socklen_t size = sizeof where;
  REQUIRE(bind(listener.number(), reinterpret_cast<sockaddr*>(&where), size) == 0);
  listen(listener.number(), 1);
  getsockname(listener.number(), reinterpret_cast<sockaddr*>(&where), &size);
  const Completion done = dialer.peer("127.0.0.1:" + std::to_string(ntohs(where.sin_port)))
                              .start_write({}, {.notification = "hi"});
  const Socket near(accept(listener.number(), nullptr, nullptr));
  const Socket far = Socket::to(target.address());
  std::array<std::string, 2> recorded;
  while (!done.poll()) {
    std::array<pollfd, 2> ends{{{near.number(), POLLIN, 0}, {far.number(), POLLIN, 0}}};
    poll(ends.data(), ends.size(), 10);
    for (const std::size_t from : {0, 1}) {
      if (ends[from].revents == 0) continue;
      const std::string text = (from == 0 ? near : far).take();
      recorded[from] += text;
      (from == 0 ? far : near).put(text);
    }
  }
  const Socket replay = Socket::to(target.address());
  replay.put(recorded[0].substr(0, recorded[0].find('}', recorded[0].find("proof")) + 1));
  const std::string answer = replay.take_until_closed();
  dup2(real_stderr.number(), STDERR_FILENO);
  std::string logged(4096, '\0');
  logged.resize(pread(fileno(log), logged.data(), logged.size(), 0));
  std::fclose(log);

  CHECK(done.wait() == Outcome());
  CHECK(mentions(answer, "unauthorized"));
  CHECK(mentions(logged, "refused a connection"));
  CHECK_FALSE(mentions(recorded[0] + recorded[1] + answer + logged, "horse"));
}

TEST_CASE("strangers on the data port are dropped, while real peers connect") {
  const Engine target({.deadlines = {.connect = 2s}});
  const Socket silent = Socket::to(target.address());
  const Socket web = Socket::to(target.address());
  const Socket newer = Socket::to(target.address());
  web.put("GET /health HTTP/1.1\r\n\r\n");
  newer.put(R"(KVFERRY00024{"wire":99,"nonce":"00"})");

  CHECK(Engine().peer(target.address()).transport() == Transport::shm);
  CHECK(mentions(newer.take_until_closed(), "wire version 99 cannot talk to wire version 1"));
  CHECK_FALSE(mentions(web.take_until_closed() + silent.take_until_closed(), "nonce"));
  CHECK(eventually([&] { return target.stats().refused_connections == 3; }));
}

TEST_CASE("a transport that was asked for by name never falls back") {
  const Engine tcp_only({.transport = Transport::tcp});
  CHECK(Engine().peer(tcp_only.address()).transport() == Transport::tcp);
  const Outcome outcome =
      thrown_by([&] { return Engine({.transport = Transport::shm}).peer(tcp_only.address()).transport(); });
  CHECK(ended_as(outcome, Status::unavailable, {"shm: the peer does not offer it"}));
  CHECK(thrown_by([] {
          Engine({.transport = Transport::verbs, .verbs = {.devices = {"nothing0"}}});
        }).status != Status::landed);
}

TEST_CASE("an engine takes a free port from its range, and says when there is none") {
  const Engine first;
  const auto port =
      static_cast<std::uint16_t>(std::stoi(first.address().substr(first.address().rfind(':') + 1)));
  CHECK(ended_as(thrown_by([&] { Engine({.ports = PortRange{port, port}}); }), Status::unavailable,
                 {"in use"}));
  const Engine second({.ports = PortRange{port, 65535}, .advertise = "node-2"});
  CHECK(second.address().starts_with("node-2:"));
  CHECK(std::stoi(second.address().substr(7)) > port);
}

}  // namespace
}  // namespace kvferry::test
