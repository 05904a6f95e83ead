#include "engine/fanout/node.hpp"

#include <sys/mman.h>

#include <cstdio>
#include <iostream>
#include <thread>

#include "common/actor.hpp"

namespace kvferry::test {
namespace {

struct Shared {
  Board board;
  std::array<std::array<char, 1024>, 8> complaints{};
};

pid_t start_child(const std::function<int()>& body) {
  std::cout.flush();
  const pid_t child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int signal : {SIGABRT, SIGSEGV, SIGTERM}) std::signal(signal, SIG_DFL);  // Not Catch2's report.
  alarm(2 * patience.count());
  // With exit handlers, in which the doubles and the sanitizers look for leaks.
  std::exit([&]() noexcept { return body(); }());
}

int reap(pid_t child) {
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

[[noreturn]] void fail_at(const Here& here, const std::string& text) {
  throw std::runtime_error(std::string(here.file_name()) + ":" + std::to_string(here.line()) + ": " + text);
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Node& node) {
  constexpr std::array names{"the host back end", "owned NCCL", "borrowed NCCL"};
  return out << names.at(static_cast<std::size_t>(node.back_end)) << " over " << node.transport << " with "
             << node.size << (node.ranks == Ranks::threads ? " threads" : " processes")
             << (node.on_gpus ? " on GPUs" : "");
}

Rank::Rank(const Node& of, std::uint32_t rank, std::string bootstrap, Board& shared)
    : node(of),
      number(rank),
      board(shared),
      engine({.transport = of.transport}),
      config{.bootstrap = std::move(bootstrap), .name = "node", .size = of.size, .rank = rank} {}

void Rank::meet() {
  if (number != node.doomed) ++board.arrivals;
  ++meetings_;
  expect(eventually([&] { return board.arrivals >= meetings_ * (node.size - (node.doomed ? 1 : 0)); }));
}

Group& Rank::form() { return group.emplace(engine, config); }

int status_of_child(const std::function<int()>& body) { return reap(start_child(body)); }

void run(const Node& node, const std::function<void(Rank&)>& body) {
  CAPTURE(node);
  Actor<std::optional<BootstrapServer>> server(Where::own_process);
  const std::string url = server.call([](std::optional<BootstrapServer>& state) {
    return state.emplace(BootstrapConfig{.listen = "127.0.0.1:0"}).url();
  });
  const std::shared_ptr<Shared> shared(
      new (mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Shared,
      [](Shared* mapped) { munmap(mapped, sizeof(Shared)); });

  const auto be_rank = [&](std::uint32_t number) {
    try {
      Rank rank(node, number, url, shared->board);
      equip(rank);
      body(rank);
    } catch (const std::exception& error) {
      auto& complaint = shared->complaints.at(number);
      std::snprintf(complaint.data(), complaint.size(), "%s", error.what());
    }
    return 0;
  };
  const auto be_every_rank = [&] {
    std::vector<std::jthread> threads;
    while (threads.size() < node.size) threads.emplace_back(be_rank, threads.size());
    return 0;
  };
  std::vector<pid_t> children;
  if (node.ranks == Ranks::threads) children.push_back(start_child(be_every_rank));
  while (node.ranks == Ranks::processes && children.size() < node.size)
    children.push_back(start_child([&] { return be_rank(children.size()); }));

  for (std::uint32_t child = 0; child < children.size(); ++child) {
    if (child != node.doomed) CHECK(reap(children[child]) == 0);
  }
  if (node.doomed) {
    kill(children[*node.doomed], SIGKILL);
    CHECK(reap(children[*node.doomed]) == -SIGKILL);
  }
  for (std::uint32_t rank = 0; rank < node.size; ++rank) {
    const std::string complaint = shared->complaints.at(rank).data();
    CAPTURE(rank, complaint);
    CHECK(complaint.empty());
  }
}

void expect(bool holds, Here here) {
  if (!holds) fail_at(here, "that does not hold");
}

void expect(const Outcome& outcome, Status status, std::initializer_list<const char*> words, Here here) {
  const auto is_said = [&](const char* word) { return mentions(outcome.reason, word); };
  if (outcome.status != status || !std::ranges::all_of(words, is_said)) fail_at(here, to_string(outcome));
}

}  // namespace kvferry::test
