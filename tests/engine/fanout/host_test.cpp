// Runs the suite on the host back end, and tests how groups form.
#include <future>

#include "engine/fanout/tier.hpp"

namespace kvferry::test {

std::vector<Node> nodes() {
  std::vector<Node> all;
  for (const Transport transport : transports()) {
    for (const Ranks ranks : {Ranks::threads, Ranks::processes})
      all.push_back({BackEnd::host, ranks, transport});
  }
  return all;
}

void equip(Rank& /*rank*/) {}

namespace {

Outcome forming(Rank& rank, auto change) {
  GroupConfig config = rank.config;
  change(config);
  return thrown_by([&] { const Group group(rank.engine, config); });
}

TEST_CASE("a group of one has nobody to wait for") {
  run({.size = 1}, [](Rank& rank) {
    rank.form();
    Trial().run(rank);
    expect(rank.group->agree({{4}, {Poll::complete}, {1}}).poll.codes == std::vector{Poll::complete});
  });
}

TEST_CASE("a group that cannot form says why") {
  run({.size = 1}, [](Rank& rank) {
    expect(forming(rank, [](GroupConfig& c) { c.rank = 1; }), Status::invalid_argument, {"no rank 1 of 1"});
    expect(forming(rank, [](GroupConfig& c) { c.size = 257; }), Status::invalid_argument, {"256"});
    expect(forming(rank, [](GroupConfig& c) { c.timeout = 0ms; }), Status::invalid_argument, {"positive"});
    expect(forming(rank, [](GroupConfig& c) { c.bootstrap = "nonsense://"; }), Status::invalid_argument);
    expect(forming(rank,
                   [](GroupConfig& c) {
                     c.size = 2;
                     c.forming_timeout = 50ms;
                   }),
           Status::timed_out, {"'node'", "in time"});
    Engine stranger({.secret = "another secret altogether"});
    expect(thrown_by([&] { const Group group(stranger, rank.config); }), Status::unauthorized);
  });
}

TEST_CASE("NCCL that is missing is named") {
  run({.size = 1}, [](Rank& rank) {
    const Outcome borrowed = forming(rank, [](GroupConfig& c) { c.nccl = {.borrowed = BorrowedNccl()}; });
    expect(borrowed, Status::unavailable);
    expect(mentions(borrowed.reason, "libnccl.so.2") || mentions(borrowed.reason, "nccl.h"));
  });
}

TEST_CASE("two groups share the ranks' engines without hearing each other") {
  run({}, [](Rank& rank) {
    GroupConfig config = rank.config;
    config.name = "second";
    Group second(rank.engine, config);
    rank.form();
    auto agreeing = std::async(std::launch::async, [&] {
      for (RequestId id = 0; id < 50; ++id)
        expect(second.agree({{id}, {1}, {0}}).poll.requests == std::vector{id});
    });
    for (int round = 0; round < 10; ++round) Trial().run(rank);
    agreeing.get();
  });
}

TEST_CASE("a source that is unregistered before every rank has read it lands nowhere", "[transports]") {
  run(EACH_NODE(), [](Rank& rank) {
    Group& group = rank.form();
    Tier tier(rank, "kv", {});
    std::optional<GroupCompletion> completion;
    if (rank.number == 0) {
      completion = group.broadcast(Trial().broadcast(rank));
      tier.region.reset();
    }
    rank.meet();
    if (!completion) completion = group.broadcast(Trial().broadcast(rank));
    expect(completion->wait(), Status::out_of_bounds, {"no longer"});
    Trial().run(rank);
  });
}

}  // namespace
}  // namespace kvferry::test
