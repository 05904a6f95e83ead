#include "bootstrap/directory.hpp"

#include <random>

#include "common/catch.hpp"

namespace kvferry::bootstrap {
namespace {

using namespace std::chrono_literals;
using test::mentions;

Outcome broken() { return {Status::failed, "the encoder broke"}; }
Outcome gave_up() { return {Status::cancelled, "the client left"}; }

Sender rank(const std::string& host, const std::string& node = "", std::uint32_t tp_size = 1,
            std::uint32_t tp_rank = 0, std::uint32_t dp_size = 1, std::uint32_t dp_rank = 0) {
  return {host, host + ":1", node, tp_size, tp_rank, dp_size, dp_rank};
}

struct Rules {
  explicit Rules(bool embedded = false, const DirectoryLimits& limits = {})
      : directory(embedded, 100, limits) {}

  /// The refusal, or `landed` if the claim holds.
  Outcome claim(const Sender& sender, RoomId room) {
    const auto refused = directory.update({sender, {room}}, now).ended;
    return refused.empty() ? Outcome{} : refused.front().outcome;
  }

  void release(const Sender& sender, RoomId room, const Outcome& outcome = {}) {
    directory.update({sender, {}, {{room, outcome}}}, now);
  }

  void abandon(RoomId room) { directory.abandon({{{room, gave_up()}}}, now); }

  News renew(const Sender& sender, LeaseId lease = no_lease) {
    directory.renew({sender, lease}, now);
    return directory.take_news(sender.id);
  }

  Answers find(std::vector<RoomId> rooms = {}, const std::string& receiver = "receiver") {
    directory.search({receiver, no_lease, std::move(rooms)}, now);
    return directory.take_answers(receiver);
  }

  void pass(Clock::duration time) { directory.expire(now += time); }

  Directory directory;
  Time now;
};

struct Embedded : Rules {
  Embedded() : Rules(true) {}
};

using Found = std::vector<Located>;
using Ends = std::vector<Ended>;

TEST_CASE_METHOD(Rules, "a room is found once every TP rank of its group has claimed it") {
  CHECK(find({7}).found.empty());
  CHECK(claim(rank("b", "n", 2, 1), 7).landed());
  CHECK(directory.take_woken_receivers().empty());
  CHECK(claim(rank("a", "n", 2, 0), 7).landed());
  CHECK(directory.take_woken_receivers().contains("receiver"));
  CHECK(find().found == Found{{7, {{"a:1", "b:1"}}}});
  CHECK(find().found.empty());
  CHECK(find({7}, "later").found == Found{{7, {{"a:1", "b:1"}}}});
}

TEST_CASE_METHOD(Rules, "unnamed senders share a server, each with its own rooms") {
  CHECK(claim(rank("a"), 1).landed());
  CHECK(claim(rank("b"), 2).landed());
  CHECK(find({1, 2}).found == Found{{1, {{"a:1"}}}, {2, {{"b:1"}}}});
}

TEST_CASE_METHOD(Rules, "a second sender alone fails, and its release changes nothing") {
  const Sender first = rank("a", "n", 2, 0);
  const Sender second = GENERATE(rank("x", "other", 2, 1), rank("x", "n", 2, 0), rank("x", "n", 4, 1),
                                 rank("x", "n", 2, 1, 2, 1));
  CHECK(claim(first, 7).landed());
  const Outcome refusal = claim(second, 7);
  CHECK(refusal.status == Status::duplicate);
  CHECK(mentions(refusal.reason, "a:1"));
  release(second, 7, refusal);
  release(second, 7);
  CHECK(claim(first, 7).landed());
  CHECK(claim(rank("b", "n", 2, 1), 7).landed());
  CHECK(find({7}).found == Found{{7, {{"a:1", "b:1"}}}});
  CHECK(renew(first).ended.empty());
}

TEST_CASE_METHOD(Rules, "a failure by one rank ends the room for all, and the first outcome stays") {
  const Sender a = rank("a", "n", 2, 0);
  const Sender b = rank("b", "n", 2, 1);
  claim(a, 7);
  find({7});
  release(b, 7, broken());
  abandon(7);
  CHECK(find().ended == Ends{{7, broken()}});
  CHECK(renew(a).ended == Ends{{7, broken()}});
  CHECK(renew(b).ended.empty());
  CHECK(claim(a, 7) == broken());
}

TEST_CASE_METHOD(Rules, "a room has landed only when all its ranks say so") {
  const Sender a = rank("a", "n", 2, 0);
  const Sender b = rank("b", "n", 2, 1);
  claim(a, 7);
  claim(b, 7);
  release(a, 7);
  release(a, 7);
  directory.leave(a.id);
  CHECK(find({7}).found == Found{{7, {{"a:1", "b:1"}}}});
  release(b, 7);
  const Outcome late = claim(rank("c"), 7);
  CHECK(late.status == Status::duplicate);
  CHECK(mentions(late.reason, "used once"));
  CHECK(find({7}).ended == Ends{{7, late}});
}

TEST_CASE_METHOD(Rules, "a room that landed on one rank before a restart is not kept for ever") {
  release(rank("a", "n", 2, 0), 7);
  CHECK(claim(rank("x"), 7).status == Status::duplicate);
  pass(Directory::outcome_lifetime);
  CHECK(claim(rank("x"), 7).landed());
}

TEST_CASE_METHOD(Rules, "an abandoned room's sender is told, whichever came first") {
  claim(rank("a"), 1);
  abandon(1);
  abandon(2);
  CHECK(directory.take_woken_senders().contains("a"));
  CHECK(renew(rank("a")).ended == Ends{{1, gave_up()}});
  CHECK(claim(rank("a"), 2) == gave_up());
  pass(Directory::outcome_lifetime - 1s);
  CHECK(claim(rank("a"), 2) == gave_up());
  pass(1s);
  CHECK(claim(rank("a"), 2).landed());
}

TEST_CASE_METHOD(Rules, "one renewal keeps all of a sender's claims, and they lapse without it") {
  claim(rank("a"), 7);
  const LeaseId lease = renew(rank("a")).lease;
  for (int i = 0; i < 5; ++i) {
    pass(lease_time - 1s);
    CHECK(renew(rank("a"), lease).lease == lease);
  }
  CHECK_FALSE(directory.has_news("a", lease));
  CHECK(claim(rank("b"), 7).status == Status::duplicate);
  pass(lease_time);
  CHECK(claim(rank("b"), 7).landed());
  CHECK(renew(rank("a"), lease).lease != lease);
}

TEST_CASE_METHOD(Rules, "a sender that restarts on its address takes over at once") {
  claim(rank("a", "n", 2, 0), 7);
  Sender restarted = rank("a", "n");
  restarted.id = "again";
  CHECK(claim(restarted, 7).landed());
  directory.leave("a");
  CHECK(find({7}).found == Found{{7, {{"a:1"}}}});
  CHECK(directory.node("n")->facts.world_size == 1);
}

TEST_CASE_METHOD(Rules, "a search ends when it is forgotten or its receiver stays away") {
  const LeaseId lease = find({1, 2}).lease;
  directory.search({.id = "receiver", .forget = {1}}, now);
  claim(rank("a"), 1);
  CHECK_FALSE(directory.has_answers("receiver", lease));
  pass(lease_time);
  claim(rank("a"), 2);
  const Answers answers = find();
  CHECK(answers.lease != lease);
  CHECK(answers.found.empty());
}

TEST_CASE("each of the directory's limits refuses what is past it") {
  Rules rules(false, {.senders = 1, .receivers = 1, .open_rooms = 1, .searches = 1, .outcomes = 1});
  CHECK(rules.claim(rank("a"), 1).landed());
  CHECK(rules.claim(rank("a"), 2).status == Status::too_large);
  CHECK(test::thrown_by([&] { rules.renew(rank("b")); }).status == Status::unavailable);
  CHECK(rules.find({3, 4}).ended.at(0).outcome.status == Status::too_large);
  CHECK(test::thrown_by([&] { rules.find({}, "another"); }).status == Status::unavailable);
  rules.abandon(1);
  rules.abandon(2);
  CHECK(rules.claim(rank("a"), 2) == gave_up());
  CHECK(rules.claim(rank("a"), 1).landed());
}

TEST_CASE_METHOD(Embedded, "every room is the node's while all its ranks are there") {
  find({4, 5});
  CHECK(renew(rank("d", "n", 2, 1, 2, 1)).owner);
  renew(rank("a", "n", 2, 0, 2, 0));
  renew(rank("c", "n", 2, 0, 2, 1));
  CHECK(find().every_room.empty());
  renew(rank("b", "n", 2, 1, 2, 0));
  const Answers answers = find();
  CHECK(answers.every_room == std::vector<Group>{{{"a:1", "b:1"}}, {{"c:1", "d:1"}}});
  CHECK(std::ranges::is_permutation(answers.found, Found{{4, {{"a:1", "b:1"}}}, {5, {{"c:1", "d:1"}}}}));
  directory.leave("c");
  CHECK(find({4}).found.empty());
}

TEST_CASE_METHOD(Embedded, "another sender's rooms are refused until the owner is gone") {
  const Sender other = GENERATE(rank("x", "other"), rank("x", "n"), rank("x", "n", 2, 1));
  renew(rank("a", "n"));
  CHECK_FALSE(renew(other).owner);
  CHECK(claim(other, 7).status == Status::duplicate);
  release(other, 7, broken());
  CHECK(find({7}).found == Found{{7, {{"a:1"}}}});
  pass(lease_time);
  CHECK(renew(other).owner);
}

TEST_CASE_METHOD(Embedded, "owners hear of their group's abandoned rooms, also if they come later") {
  const Sender even = rank("a", "n", 1, 0, 2, 0);
  const LeaseId lease = renew(even).lease;
  abandon(4);
  abandon(5);
  CHECK(renew(even, lease).ended == Ends{{4, gave_up()}});
  CHECK(renew(even, lease).ended.empty());
  CHECK(renew(rank("b", "n", 1, 0, 2, 1)).ended == Ends{{5, gave_up()}});
  CHECK(find({4}).ended == Ends{{4, gave_up()}});
}

TEST_CASE("in any order of events, a room has one node and keeps its first outcome") {
  const std::vector senders = {rank("a0", "a", 2, 0), rank("a1", "a", 2, 1), rank("b0", "b", 2, 0),
                               rank("b1", "b", 2, 1)};
  std::mt19937 random(GENERATE(range(0U, 20U)));
  Rules rules(random() % 4 == 0);
  std::map<RoomId, Outcome> outcomes;
  for (RoomId step = 0; step < 300; ++step) {
    const Sender& sender = senders[random() % senders.size()];
    const RoomId room = step / 20 + random() % 3;
    const auto event = random() % 20;
    if (event < 12) rules.claim(sender, room);
    if (event >= 9 && event < 16) rules.release(sender, room);
    if (event == 16) rules.release(sender, room, broken());
    if (event == 17) rules.abandon(room);
    if (event == 18) rules.directory.leave(sender.id);
    if (event == 19) rules.pass(2s);
    const Answers answers = rules.find({room});
    for (const auto& [id, group] : answers.found) {
      REQUIRE((group == Group{{"a0:1", "a1:1"}} || group == Group{{"b0:1", "b1:1"}}));
      REQUIRE_FALSE(outcomes.contains(id));
    }
    for (const auto& [id, outcome] : answers.ended)
      REQUIRE(outcomes.emplace(id, outcome).first->second == outcome);
  }
  CHECK_FALSE(outcomes.empty());
}

TEST_CASE("a node's sizes are fixed until its routes lapse") {
  Routes routes;
  const Time start;
  const Registration resized{"n", {4, 1}, 0, Address{"b", 1}};
  routes.put({"n", {2, 1}, 0, Address{"a", 1}}, start);
  routes.put(resized, start + Routes::lifetime - 1s);
  routes.expire(start + Routes::lifetime - 1s);
  CHECK(routes.find("n")->facts.world_size == 2);
  routes.expire(start + Routes::lifetime);
  routes.put(resized, start + Routes::lifetime);
  CHECK(routes.find("n")->facts.world_size == 4);
}

}  // namespace
}  // namespace kvferry::bootstrap
