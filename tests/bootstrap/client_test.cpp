#include "bootstrap/client.hpp"

#include <condition_variable>
#include <filesystem>
#include <map>
#include <mutex>
#include <thread>

#include "bootstrap/protocol.hpp"
#include "kvferry/bootstrap.hpp"
#include "sockets.hpp"

namespace kvferry::bootstrap {
namespace {

using namespace std::chrono_literals;
using test::mentions;

constexpr auto patience = 60s;

Outcome broken() { return {Status::failed, "the encoder broke"}; }
Outcome gave_up() { return {Status::cancelled, "the client left"}; }

/// For what has no callback.
bool eventually(const std::function<bool()>& condition) {
  const Time deadline = Clock::now() + patience;
  for (; Clock::now() < deadline; std::this_thread::sleep_for(1ms)) {
    if (condition()) return true;
  }
  return false;
}

template <class Value>
class Inbox {
 public:
  void put(std::uint64_t key, Value value) {
    const std::lock_guard lock(mutex_);
    values_.emplace(key, std::move(value));
    changed_.notify_all();
  }

  Value take(std::uint64_t key) {
    std::unique_lock lock(mutex_);
    REQUIRE(changed_.wait_for(lock, patience, [&] { return values_.contains(key); }));
    return values_.extract(key).mapped();
  }

  bool empty() {
    const std::lock_guard lock(mutex_);
    return values_.empty();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<std::uint64_t, Value> values_;
};

/// Its engine is at HOST:1, where nobody dials.
struct Rank {
  Rank(const std::string& host, const SenderConfig& config, const std::string& secret = "")
      : publisher(config, {host, 1}, Secret(secret),
                  [this](RoomId room, Outcome outcome) { ended.put(room, std::move(outcome)); }) {}

  Inbox<Outcome> ended;
  Publisher publisher;
};

/// A room's id is also its ticket.
struct Receiver {
  struct Answer {
    Group senders;
    Outcome outcome;
  };

  explicit Receiver(Address address, const std::string& secret = "")
      : server(std::move(address)),
        locator(Secret(secret),
                [this](Locator::Ticket ticket, const Locator::Senders& senders, Outcome outcome) {
                  answers.put(ticket, {senders ? *senders : Group(), std::move(outcome)});
                }) {}

  void locate(RoomId room) { locator.locate(room, server, room); }
  void abandon(RoomId room, const Outcome& outcome = gave_up()) {
    locator.abandon(room, server, room, outcome);
  }

  Answer find(RoomId room) {
    locate(room);
    return answers.take(room);
  }

  Address server;
  Inbox<Answer> answers;
  Locator locator;
};

struct Site {
  void start(bool embedded = false) { server.emplace(BootstrapConfig{.listen = url, .embedded = embedded}); }

  test::ReservedPort port;
  std::string url = port.address().text();
  std::optional<BootstrapServer> server;
  Receiver receiver{port.address()};
};

TEST_CASE("a URL is taken as people type it") {
  for (const char* url : {"http://host:80", "host:80", " HTTP://host:80/\r\n"}) {
    CHECK(parse_url(url) == Address{"host", 80});
  }
  CHECK(parse_url("http://[::1]:8998/") == Address{"::1", 8998});
  for (const char* url :
       {"", "http://host", "https://host:1", "host:1/route", "host:0", "a\r\nb:1", "u@host:1"}) {
    CAPTURE(url);
    CHECK(test::thrown_by([&] { parse_url(url); }).status == Status::invalid_argument);
  }
}

TEST_CASE_METHOD(Site, "a publisher refuses at once what the server would") {
  CHECK(mentions(test::thrown_by([&] { Rank("a", {url, "", 2, 2}); }).reason, "tp_rank"));
  CHECK(mentions(test::thrown_by([&] { Rank("a", {url, std::string(300, 'n')}); }).reason, "node is longer"));
}

TEST_CASE_METHOD(Site, "the sides meet, whichever comes first") {
  start();
  Rank a("a", {url, "n", 2, 0});
  Rank b("b", {url, "n", 2, 1});
  receiver.locate(UINT64_MAX);
  receiver.locator.locate(99, receiver.server, UINT64_MAX);
  for (const RoomId room : {RoomId{0}, RoomId{UINT64_MAX}}) {
    b.publisher.claim(room);
    a.publisher.claim(room);
    CHECK(receiver.find(0).senders == Group{{"a:1", "b:1"}});
  }
  CHECK(receiver.answers.take(UINT64_MAX).senders == Group{{"a:1", "b:1"}});
  CHECK(receiver.answers.take(99).senders == Group{{"a:1", "b:1"}});
  CHECK_FALSE(receiver.locator.cached(receiver.server, 0));
}

TEST_CASE("servers are reached by name and over IPv6") {
  const bool ipv6 = GENERATE(false, true);
  std::optional<BootstrapServer> server;
  const Outcome refusal = test::thrown_by([&] {
    server.emplace(ipv6 ? BootstrapConfig{"[::1]:0"} : BootstrapConfig{"localhost:0", "localhost"});
  });
  if (ipv6 && !server) {
    WARN("skipped, because this machine has no IPv6 loopback: " << refusal);
    return;
  }
  REQUIRE(server);
  Rank a("fd00::1", {server->url()});
  a.publisher.claim(7);
  CHECK(Receiver(parse_url(server->url())).find(7).senders == Group{{"[fd00::1]:1"}});
}

TEST_CASE_METHOD(Site, "both sides outlast a server that starts late and restarts empty") {
  const bool embedded = GENERATE(false, true);
  Rank a("a", {url});
  a.publisher.claim(1);
  a.publisher.claim(2);
  receiver.locate(1);
  CHECK(eventually([&] { return mentions(a.publisher.trouble(), "refused"); }));
  CHECK(eventually([&] { return mentions(receiver.locator.trouble(receiver.server), "refused"); }));
  start(embedded);
  CHECK(receiver.answers.take(1).senders == Group{{"a:1"}});
  CHECK(receiver.locator.trouble(receiver.server).empty());
  CHECK(eventually([&] { return a.publisher.trouble().empty(); }));

  receiver.locate(3);
  start(embedded);
  CHECK(receiver.find(2).senders == Group{{"a:1"}});
  a.publisher.claim(3);
  CHECK(receiver.answers.take(3).senders == Group{{"a:1"}});
}

TEST_CASE_METHOD(Site, "a second sender alone fails, and may have the room once the first has closed") {
  start(GENERATE(false, true));
  std::optional<Rank> first(std::in_place, "a", SenderConfig{url});
  first->publisher.claim(7);
  CHECK(receiver.find(7).senders == Group{{"a:1"}});
  {
    Rank second("b", {url, GENERATE(as<std::string>(), "", "other")});
    second.publisher.claim(7);
    CHECK(second.ended.take(7).status == Status::duplicate);
    second.publisher.claim(7);
    second.publisher.release(7, broken());
  }
  receiver.abandon(7, {Status::duplicate, "a second receiver"});
  CHECK(receiver.find(7).senders == Group{{"a:1"}});
  CHECK(first->ended.empty());

  first.reset();
  test::RawClient client(port.address().port);
  REQUIRE(eventually([&] { return client.ask("GET /route?engine_rank=0&target_dp_group=0").status == 500; }));
  Rank third("c", {url});
  third.publisher.claim(7);
  CHECK(receiver.find(7).senders == Group{{"c:1"}});
}

TEST_CASE_METHOD(Site, "a sender's outcome reaches receivers that wait and that come later") {
  receiver.locate(1);
  Rank a("a", {url, "\xFF"});
  a.publisher.claim(1);
  a.publisher.release(1, broken());
  a.publisher.claim(2);
  a.publisher.release(2, {});
  a.publisher.claim(3);
  a.publisher.release(3, {Status::failed, "bad \xFF byte" + std::string(5000000, '.')});
  start();
  CHECK(receiver.answers.take(1).outcome == broken());
  CHECK(receiver.find(2).outcome.status == Status::duplicate);
  CHECK(receiver.find(3).outcome.reason.starts_with("bad \xEF\xBF\xBD byte"));
}

TEST_CASE_METHOD(Site, "a receiver's outcome reaches senders that wait and that come later") {
  start(GENERATE(false, true));
  receiver.abandon(1);
  CHECK(receiver.find(1).outcome == gave_up());
  Rank a("a", {url});
  a.publisher.claim(1);
  CHECK(a.ended.take(1) == gave_up());
  a.publisher.claim(2);
  CHECK(receiver.find(2).senders == Group{{"a:1"}});
  receiver.abandon(2);
  CHECK(a.ended.take(2) == gave_up());
}

TEST_CASE_METHOD(Site, "destructors deliver what is queued, and return without a server") {
  const bool served = GENERATE(false, true);
  if (served) start();
  Receiver(port.address()).abandon(1);
  {
    Rank a("a", {url});
    a.publisher.claim(2);
    a.publisher.release(2, broken());
  }
  if (served) {
    CHECK(receiver.find(1).outcome == gave_up());
    CHECK(receiver.find(2).outcome == broken());
  } else {
    start();
    Rank b("b", {url});
    b.publisher.claim(2);
    CHECK(receiver.find(2).senders == Group{{"b:1"}});
  }
}

TEST_CASE_METHOD(Site, "an embedded server's answer is cached until its senders cannot be reached") {
  start(true);
  const Rank even("a", {url, "n", 1, 0, 2, 0});
  Rank odd("b", {url, "n", 1, 0, 2, 1});
  CHECK_FALSE(receiver.locator.cached(receiver.server, 4));
  CHECK(receiver.find(4).senders == Group{{"a:1"}});
  CHECK(*receiver.locator.cached(receiver.server, 101) == Group{{"b:1"}});
  receiver.abandon(5);
  CHECK(odd.ended.take(5) == gave_up());

  server.reset();
  CHECK(*receiver.locator.cached(receiver.server, 100) == Group{{"a:1"}});
  receiver.locator.locate_again(6, receiver.server, 6);
  CHECK_FALSE(receiver.locator.cached(receiver.server, 100));
  start(true);
  CHECK(receiver.answers.take(6).senders == Group{{"a:1"}});
}

TEST_CASE_METHOD(Site, "a wrong secret fails a sender's rooms, and leaves nothing on the server") {
  start(GENERATE(false, true));
  Rank stranger("x", {url}, "another secret");
  for (const RoomId room : {1, 2}) {
    stranger.publisher.claim(room);
    const Outcome outcome = stranger.ended.take(room);
    CHECK(outcome.status == Status::unauthorized);
    CHECK(mentions(outcome.reason, std::string(Secret::remedy)));
  }
  Receiver(port.address(), "another secret").abandon(1);
  Rank a("a", {url});
  a.publisher.claim(1);
  CHECK(receiver.find(1).senders == Group{{"a:1"}});
}

TEST_CASE_METHOD(Site, "a server that never answers holds up only its own rooms") {
  const test::ReservedPort silent;
  silent.accept_and_never_answer();
  receiver.locator.locate(1, silent.address(), 1);
  start();
  Rank a("a", {url});
  a.publisher.claim(2);
  CHECK(receiver.find(2).senders == Group{{"a:1"}});
  CHECK(mentions(receiver.locator.trouble(silent.address()), "answer"));
}

TEST_CASE_METHOD(Site, "callbacks may call back, and an abandoned search stays silent") {
  start();
  Rank a("a", {url});
  a.publisher.claim(1);
  Inbox<bool> found;
  Locator locator(Secret(""), [&](Locator::Ticket ticket, const Locator::Senders& senders, const Outcome&) {
    found.put(ticket, senders != nullptr);
    if (ticket != 1) return;
    locator.locate_again(2, port.address(), 1);
    locator.abandon(2, port.address(), 1, {});
    locator.locate_again(3, port.address(), 1);
  });
  locator.locate(1, port.address(), 1);
  CHECK(found.take(1));
  CHECK(found.take(3));
  CHECK(found.empty());
}

TEST_CASE_METHOD(Site, "thousands of rooms share a few connections") {
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
  };
  constexpr RoomId rooms = 5 * max_rooms_per_message;
  start();
  Rank a("a", {url});
  const auto before = descriptors();
  for (RoomId room = 0; room < rooms; ++room) receiver.locate(room);
  for (RoomId room = 0; room < rooms; ++room) a.publisher.claim(room);
  for (RoomId room = 0; room < rooms; ++room) REQUIRE(receiver.answers.take(room).senders == Group{{"a:1"}});
  for (RoomId room = 0; room < rooms; ++room) receiver.abandon(room);
  for (RoomId room = 0; room < rooms; ++room) REQUIRE(a.ended.take(room) == gave_up());
  CHECK(descriptors() <= before + 8);  // Both ends of two connections for each side.
}

}  // namespace
}  // namespace kvferry::bootstrap
