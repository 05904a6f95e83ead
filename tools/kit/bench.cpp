#include "kit/bench.hpp"

#include <algorithm>

#include "kit/process.hpp"

namespace kvferry::tools {
namespace {

void serve(const Bench& bench, BenchSide& side) {
  print_line(side.engine.address());
  const Message job = side.receive();
  if (job.kind != bench.name) {
    throw Error(Status::mismatch,
                fmt::format("one side runs 'bench {}' and the other 'bench {}'", bench.name, job.kind));
  }
  bench.serve(side, job);
}

void drive(const Bench& bench, BenchSide& side, const BenchOptions& options, const Given& given) {
  std::optional<Child> child;
  if (options.peer.empty()) {
    const Arguments settings = child_arguments(options.run, given, side.deadline.with_grace());
    child.emplace("the serving process", joined({"bench", bench.name, "--serve"}, settings), side.deadline);
  } else if (hidden_from(side.engine.address(), options.peer)) {
    throw bad_input("{} could not connect back to {}; add --listen 0.0.0.0, or this host's own address",
                    options.peer, side.engine.address());
  }
  side.meet(child ? child->read_line() : options.peer);
  const BenchResult result = bench.drive(side);
  const Record setting = {{"transport", "transport", std::string(to_string(side.other().transport()))},
                          {"memory", "memory", std::string(name_of(options.memory))}};
  side.try_send({"done"});
  if (child) child->finish();
  print_verified({joined(setting, result.fields), result.list_key, result.list}, result.verified,
                 options.run.json);
}

}  // namespace

Flags bench_flags(BenchOptions& options) {
  return joined<Flags>(
      {{"--memory", "KIND", "ordinary (mmap) or allocated (by the engine)",
        into(options.memory, parse_memory), "ordinary"},
       {"--serve", "", "Be the far side of one run, and print the address for --peer", into(options.serve)},
       {"--peer", "HOST:PORT", "Run against that --serve, instead of a local process", into(options.peer)}},
      run_flags(options.run, "300"));
}

BootstrapConfig embedded_server(const EngineConfig& engine) {
  return {.listen = any_port_of(engine.listen),
          .advertise = engine.advertise.empty() ? "" : any_port_of(engine.advertise),
          .embedded = true};
}

void VerbsWork::add(const EngineStats& before, const EngineStats& after) {
  total_.work_requests += after.work_requests - before.work_requests;
  total_.doorbells += after.doorbells - before.doorbells;
  total_.completions += after.completions - before.completions;
}

Record VerbsWork::each(const std::string& unit, std::uint64_t count) const {
  const auto mean = [&](std::uint64_t all) { return static_cast<double>(all) / static_cast<double>(count); };
  return {{"work_requests_per_" + unit, "work requests a " + unit, mean(total_.work_requests)},
          {"doorbells_per_" + unit, "doorbells a " + unit, mean(total_.doorbells)},
          {"completions_per_" + unit, "completions a " + unit, mean(total_.completions)}};
}

void BenchSide::meet(const std::string& address) {
  other_ = engine.peer(address);
  other_address_ = address;
}

void BenchSide::send(const Message& message) const {
  deadline.check("running the benchmark");
  require_landed(other().write(Batch(), {encode(message), deadline.remaining()}));
}

void BenchSide::try_send(const Message& message) const {
  if (other_) std::ignore = other_->write(Batch(), {encode(message), std::chrono::seconds(2)});
}

Message BenchSide::receive() {
  while (inbox_.empty()) {
    if (!collect(patience())) check_other();
  }
  Message message = std::move(inbox_.front());
  inbox_.pop_front();
  return message;
}

Message BenchSide::call(const Message& request) {
  send(request);
  Message answer = receive();
  answer.expect("reply");
  return answer;
}

// Long enough that a healthy run is not disturbed by checks.
std::chrono::milliseconds BenchSide::patience() const {
  return std::min<std::chrono::milliseconds>(deadline.remaining(), std::chrono::seconds(3));
}

bool BenchSide::collect(std::chrono::milliseconds timeout) {
  const std::vector<Notification> arrived = engine.notifications(timeout);
  for (const Notification& notification : arrived) {
    if (!other_) meet(notification.peer);
    if (speaker_.empty()) speaker_ = notification.peer;
    if (notification.peer == speaker_) {
      inbox_.push_back(decode(notification.text, "the other side"));
    } else {
      const Message busy = failure_message({Status::duplicate, "it is busy with another run"});
      std::ignore = engine.peer(notification.peer).start_write(Batch(), {encode(busy)});
    }
  }
  return !arrived.empty();
}

void BenchSide::check_other() {
  if (collect({})) return;
  deadline.check(other_ ? "waiting for the other side" : "waiting for a --peer");
  if (other_) std::ignore = other_->regions();  // A round trip, which throws if it has died.
}

void run_bench(const Bench& bench, const BenchOptions& options, const Given& given) {
  if (options.serve && given.contains("--peer")) throw bad_input("--serve and --peer exclude each other");
  BenchSide side(options.run);
  try {
    options.serve ? serve(bench, side) : drive(bench, side, options, given);
  } catch (const Error& error) {
    const bool other_is_ours = !options.serve && options.peer.empty();
    if (!other_is_ours) side.try_send(failure_message(error));
    throw;
  }
}

}  // namespace kvferry::tools
