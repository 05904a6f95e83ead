#include <sys/mman.h>

#include <csignal>

#include "engine/fanout/tier.hpp"

namespace kvferry::test {
namespace {

std::vector<Node> nodes_of_processes() {
  std::vector<Node> all = nodes();
  std::erase_if(all, [](const Node& node) { return node.ranks != Ranks::processes; });
  for (Node& node : all) node.doomed = node.size - 1;
  return all;
}

void expect_broken(Rank& rank, const GroupCompletion& completion, Status status,
                   Here here = Here::current()) {
  const Outcome outcome = completion.wait();
  expect(outcome, status, {"rank"}, here);
  expect(thrown_by([&] { std::ignore = rank.group->agree({}); }), status, {}, here);
}

TEST_CASE("a rank that dies before a fan-out fails it on the others, with nothing moved", "[transports]") {
  run(GENERATE(from_range(nodes_of_processes())), [](Rank& rank) {
    Group& group = rank.form();
    const Tier tier(rank, "kv", {});
    rank.meet();
    if (rank.last()) raise(SIGKILL);
    const GroupCompletion completion = group.broadcast(Trial().broadcast(rank));
    expect_broken(rank, completion, Status::peer_lost);
    expect(!completion.memory_held() && untouched(tier.read()));
  });
}

TEST_CASE("a rank that has left is named at once, and a new group can take the name") {
  run(EACH_NODE(), [](Rank& rank) {
    Group& group = rank.form();
    {
      const Tier tier(rank, "kv", {});
      if (!rank.last())
        expect(group.broadcast(Trial().broadcast(rank)).wait(), Status::peer_lost, {"has left"});
    }
    rank.group.reset();
    rank.form();
    Trial().run(rank);
  });
}

TEST_CASE("a rank that never calls is named at the deadline") {
  run(EACH_NODE(), [](Rank& rank) {
    if (rank.number == 0) rank.config.timeout = 100ms;
    Group& group = rank.form();
    const Tier tier(rank, "kv", {});
    rank.meet();
    if (!rank.last()) expect_broken(rank, group.broadcast(Trial().broadcast(rank)), Status::timed_out);
    if (!rank.last()) rank.group.reset();  // By then the last rank has heard.
    rank.meet();
    if (rank.last()) expect(group.broadcast(Trial().broadcast(rank)).wait(), Status::timed_out);
    expect(untouched(tier.read()));
  });
}

// The first byte that is written to this rank's cache raises `signal`.
void set_trap(Rank& rank, const Shape& shape, int signal) {
  void* const trap = mmap(nullptr, shape.bytes(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  static const Region region = rank.engine.register_memory(trap, shape.bytes());
  static const int raised = signal;
  rank.group->register_cache("kv", shape.layout(region));
  std::signal(SIGSEGV, [](int) { raise(raised); });
}

TEST_CASE("a rank that dies or freezes in the middle of a fan-out fails it on the others") {
  std::vector<Node> fitting = nodes_of_processes();
  // A socket reports memory that it cannot write, and raises no signal.
  std::erase_if(fitting, [](const Node& node) { return node.transport == Transport::tcp; });
  const Node node = GENERATE_COPY(from_range(fitting));
  const bool dies = GENERATE(true, false);
  run(node, [dies](Rank& rank) {
    if (rank.config.nccl) rank.config.nccl->buffer_bytes = 4 << 20;
    if (!dies && rank.number == 0) rank.config.timeout = 500ms;
    Group& group = rank.form();
    const Shape shape{.layers = 4, .blocks = 4, .block_bytes = 1 << 20};
    std::optional<Tier> tier;
    rank.last() ? set_trap(rank, shape, dies ? SIGKILL : SIGSTOP) : void(tier.emplace(rank, "kv", shape));
    rank.meet();
    const GroupCompletion completion = group.broadcast({0, "kv", {0, 1, 2, 3}, "kv", {3, 2, 1, 0}});
    expect_broken(rank, completion, dies ? Status::peer_lost : Status::timed_out);
    if (rank.last()) raise(SIGSTOP);  // It was too slow even to start.
    if (rank.framework) {
      expect(!dies || completion.memory_held());
      rank.meet();
      rank.framework->abort();
    }
    expect(eventually([&] { return !completion.memory_held(); }));
  });
}

}  // namespace
}  // namespace kvferry::test
