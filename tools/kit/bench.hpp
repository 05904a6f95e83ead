// The two processes of a benchmark. One drives and reports; the other serves. They talk in notifications, so
// a run on one machine and a run between two take the same path.
#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>

#include "kit/memory.hpp"
#include "kit/message.hpp"
#include "kit/options.hpp"
#include "kit/report.hpp"
#include "kit/usage.hpp"
#include "kvferry/bootstrap.hpp"
#include "kvferry/engine.hpp"

namespace kvferry::tools {

struct BenchOptions {
  RunOptions run{};
  Memory memory = Memory::ordinary;
  bool serve = false;
  std::string peer;

  /// How many of the two sides take memory from this machine.
  [[nodiscard]] std::uint64_t sides_here() const { return serve || !peer.empty() ? 1 : 2; }
};

Flags bench_flags(BenchOptions& options);

/// For a driver that sends through rooms: a server that is reached as its engine is.
BootstrapConfig embedded_server(const EngineConfig& engine);

/// Adds up what the verbs transport did during the timed transfers.
class VerbsWork {
 public:
  void add(const EngineStats& before, const EngineStats& after);
  /// The means over `count` of `unit`, such as "batch".
  [[nodiscard]] Record each(const std::string& unit, std::uint64_t count) const;

 private:
  EngineStats total_;
};

/// This process's engine and its line to the other. The calls throw Error, also for the other side's failure.
class BenchSide {
 public:
  explicit BenchSide(const RunOptions& options)
      : deadline(options.timeout), engine(engine_config(options, deadline)) {}

  void meet(const std::string& address);
  [[nodiscard]] const std::string& other_address() const { return other_address_; }
  [[nodiscard]] const Peer& other() const { return other_.value(); }

  void send(const Message& message) const;
  /// For last words: the other side may be gone before it acknowledges them.
  void try_send(const Message& message) const;
  /// The first message's sender becomes the other side, if there is none yet.
  Message receive();
  Message call(const Message& request);
  void reply(std::map<std::string, std::uint64_t> numbers = {}) const { send({"reply", std::move(numbers)}); }

  /// Blocks in `waiter.wait()` until that is true, for as long as the other side lives.
  void await(auto& waiter) {
    while (!waiter.wait(patience())) check_other();
  }

  const Deadline deadline;
  MemoryMeter meter;
  Engine engine;

 private:
  [[nodiscard]] std::chrono::milliseconds patience() const;
  bool collect(std::chrono::milliseconds timeout);
  void check_other();

  std::string other_address_;
  std::string speaker_;  // What the other side advertises, which need not be what was dialled.
  std::optional<Peer> other_;
  std::deque<Message> inbox_;
};

struct BenchResult {
  Record fields;
  bool verified = false;
  std::string list_key{};  ///< These two are as in Report.
  std::vector<Record> list{};
};

struct Bench {
  std::string name;  ///< The subcommand under `bench`, and the kind of the driver's first message.
  std::function<BenchResult(BenchSide&)> drive;
  /// Takes that first message, and answers further ones until one is "done".
  std::function<void(BenchSide&, const Message&)> serve;
};

/// Takes the part that the options name, starts the other if they name none, and prints the report.
void run_bench(const Bench& bench, const BenchOptions& options, const Given& given);

}  // namespace kvferry::tools
