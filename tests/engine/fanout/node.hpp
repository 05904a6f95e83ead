// Runs one function on every rank of a node. The ranks are threads of one child process or a child each, so
// the test's own process never starts a thread or CUDA, and can always fork.
#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "common/catch.hpp"
#include "common/waiting.hpp"
#include "kvferry/kvferry.hpp"

namespace kvferry::test {

enum class BackEnd : std::uint8_t { host, owned_nccl, borrowed_nccl };
enum class Ranks : std::uint8_t { threads, processes };

struct Node {
  BackEnd back_end = BackEnd::host;
  Ranks ranks = Ranks::processes;
  Transport transport = Transport::automatic;
  std::uint32_t size = 3;
  bool on_gpus = false;                   ///< Always so with NCCL.
  std::optional<std::uint32_t> doomed{};  ///< A rank that never returns.

  [[nodiscard]] bool nccl() const { return back_end != BackEnd::host; }
};

std::ostream& operator<<(std::ostream& out, const Node& node);

/// Memory that all ranks share.
struct Board {
  std::atomic<std::uint32_t> arrivals = 0;
  std::atomic<bool> flag = false;
  std::array<char, 128> note{};
};

/// What owns a borrowed communicator and its stream.
class Framework {
 public:
  Framework() = default;
  Framework(const Framework&) = delete;
  Framework& operator=(const Framework&) = delete;
  virtual ~Framework() = default;

  virtual void abort() = 0;
};

class Rank {
 public:
  Rank(const Node& of, std::uint32_t rank, std::string bootstrap, Board& shared);

  /// Returns once every rank has called as often. Nobody waits for a doomed one.
  void meet();
  Group& form();
  [[nodiscard]] bool last() const { return number + 1 == node.size; }

  const Node& node;
  const std::uint32_t number;
  Board& board;
  Engine engine;
  GroupConfig config;  ///< What form() uses.
  std::optional<int> gpu;
  std::unique_ptr<Framework> framework;
  std::optional<Group> group;

 private:
  std::uint32_t meetings_ = 0;
};

// Each program that holds the suite defines these two.

/// The nodes that the suite runs on.
std::vector<Node> nodes();
/// Gives the rank its GPU, and its config its back end.
void equip(Rank& rank);

/// Fails the test if a rank throws, or its process does not exit cleanly.
void run(const Node& node, const std::function<void(Rank&)>& body);
/// Runs `body` in a child process, and gives its exit status, or minus its signal.
int status_of_child(const std::function<int()>& body);

// Catch2 cannot be used within a rank. These throw instead.
using Here = std::source_location;
void expect(bool holds, Here here = Here::current());
void expect(const Outcome& outcome, Status status, std::initializer_list<const char*> words = {},
            Here here = Here::current());

}  // namespace kvferry::test

#define EACH_NODE() GENERATE(from_range(::kvferry::test::nodes()))
