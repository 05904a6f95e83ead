// Each rank reads the roots' shares into its own memory. So nothing lands there that it did not ask for, and
// nothing after its reads have ended.
#include "engine/fanout/back_end.hpp"

namespace kvferry::fanout {
namespace {

enum Stage : std::uint8_t {
  offered,  ///< Each root says where its share lies.
  read,     ///< Each rank says how its reads ended.
  held,     ///< Each root says that its source was still ours after the last read.
};

class HostFanout final : public GroupCompletion::State, public std::enable_shared_from_this<HostFanout> {
 public:
  HostFanout(std::shared_ptr<Mesh> mesh, std::uint64_t call, Plan plan)
      : mesh_(std::move(mesh)), call_(call), plan_(std::move(plan)), sources_(plan_.shares.size()) {
    source_.emplace(mesh_->hub().registry(), plan_.source);
    for (const Share& share : plan_.shares) const Access checked(mesh_->hub().registry(), share.destination);
  }

  void start() { say(offered, {plan_.subject, wire::encode(plan_.source)}, &HostFanout::start_reads); }

  std::optional<Outcome> poll() override { return ended_.is_set() ? std::optional(outcome_) : std::nullopt; }

  bool wait_until(Clock::time_point deadline) override {
    return mesh_->hub().reactor().wait(ended_, deadline);
  }

 private:
  void say(Stage stage, const Word& word, void (HostFanout::*then)(const Bodies&)) {
    mesh_->say({call_, stage}, word, deadline_,
               [self = shared_from_this(), then](const Outcome& outcome, const Bodies& bodies) {
                 outcome.landed() ? (*self.*then)(bodies) : self->end(outcome);
               });
  }

  void start_reads(const Bodies& offers) {
    reads_left_ = plan_.shares.size() + 1;
    for (std::size_t i = 0; i < plan_.shares.size(); ++i) {
      try {
        start_read(plan_.shares[i], sources_[i] = wire::decode<Pieces>(offers[plan_.shares[i].root]));
      } catch (const Error& error) {
        on_read(error.outcome());
      }
    }
    on_read({});
  }

  void start_read(Share& share, Pieces& source) {
    if (share.destination.groups.empty()) return on_read({});
    merge_repeats(share.destination, source);
    TransferSpec spec{.direction = Direction::read, .local = &share.destination, .remote = &source};
    spec.deadline = deadline_;
    spec.done = [self = shared_from_this()](const Outcome& outcome) { self->on_read(outcome); };
    mesh_->link_to(share.root)->submit(std::move(spec));
  }

  void on_read(const Outcome& outcome) {
    std::unique_lock lock(mutex_);
    if (reads_.landed()) reads_ = outcome;
    if (--reads_left_ > 0) return;
    lock.unlock();
    say(read, {.outcome = reads_}, &HostFanout::vouch);
  }

  void vouch(const Bodies& /*none*/) {
    say(held, {.outcome = source_->revoked() ? Access::revoked_outcome() : Outcome()}, &HostFanout::land);
  }

  void land(const Bodies& /*none*/) { end({}); }

  void end(const Outcome& outcome) {
    source_.reset();
    outcome_ = outcome;
    ended_.set();
  }

  const std::shared_ptr<Mesh> mesh_;
  const std::uint64_t call_;
  const Clock::time_point deadline_ = mesh_->deadline();
  Plan plan_;
  std::vector<Pieces> sources_;  // For each share, on its root.
  std::optional<Access> source_;

  std::mutex mutex_;
  std::size_t reads_left_ = 0;
  Outcome reads_;
  Outcome outcome_;
  Event ended_;
};

class HostBackEnd final : public BackEnd {
 public:
  explicit HostBackEnd(std::shared_ptr<Mesh> mesh) : mesh_(std::move(mesh)) {
    const Clock::time_point deadline = mesh_->forming_deadline();
    mesh_->join("", deadline);
    mesh_->exchange({}, {"the host back end"}, deadline);
  }

  Running start(std::uint64_t call, Plan plan) override {
    auto fanout = std::make_shared<HostFanout>(mesh_, call, std::move(plan));
    fanout->start();
    return fanout;
  }

 private:
  std::shared_ptr<Mesh> mesh_;
};

}  // namespace

std::unique_ptr<BackEnd> open_host_back_end(const std::shared_ptr<Mesh>& mesh) {
  return std::make_unique<HostBackEnd>(mesh);
}

}  // namespace kvferry::fanout
