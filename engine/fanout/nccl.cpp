// The ranks first agree, over their links, on what they are about to do. Only then does the calling thread
// issue it, so NCCL never sees collectives that differ, or one with a rank that is known to be gone.
#include "transport/cuda/nccl.hpp"

#include <fmt/core.h>

#include <condition_variable>
#include <deque>
#include <thread>

#include "engine/fanout/back_end.hpp"
#include "engine/fanout/packing.hpp"
#include "engine/waiting.hpp"
#include "support/interrupt.hpp"
#include "support/log.hpp"

namespace kvferry::fanout {
namespace {

using namespace std::chrono_literals;

constexpr std::uint64_t slice_alignment = 256;
constexpr std::uint64_t least_buffer_bytes = slice_alignment * GroupConfig::max_size;
constexpr auto closing_time = 2s;
constexpr auto watch_period = 10ms;

// Neither a stream nor a communicator has anything to sleep on. Naps stay short beside the time so far.
void poll_until(const auto& done) {
  for (const Clock::time_point start = Clock::now(); !done();) {
    const Clock::duration waited = Clock::now() - start;
    waited < 2ms ? std::this_thread::yield()
                 : std::this_thread::sleep_for(std::min<Clock::duration>(waited / 64, 1ms));
  }
}

struct Job {
  std::uint64_t call = 0;
  Clock::time_point deadline;
  std::optional<cuda::Event> finished{};
  std::optional<Side> source{};
  std::deque<Side> destinations{};  ///< For each share.
  std::optional<Outcome> outcome{};

  [[nodiscard]] bool held() const { return finished.has_value(); }
  [[nodiscard]] bool revoked() const {
    return source->revoked() || std::ranges::any_of(destinations, &Side::revoked);
  }
  void release() {
    finished.reset();
    source.reset();
    destinations.clear();
  }
};

/// A communicator, its stream and the jobs on it. Any thread may call.
class Ring {
 public:
  Ring(std::shared_ptr<Mesh> mesh, const NcclConfig& config);

  std::shared_ptr<Job> start(std::uint64_t call, Plan plan);
  /// The job's outcome, and whether its memory is held.
  std::pair<std::optional<Outcome>, bool> state_of(const Job& job);
  /// Ends jobs that nobody polls, so that a dead rank does not hold the GPU, nor a finished job its regions.
  void watch(const std::stop_token& stop);
  /// Whether the stream has run all our work and, within a moment, whatever else a borrowed one holds.
  bool drained();
  /// Frees everything. The stream has drained.
  void close();

 private:
  void connect(const NcclConfig& config);
  void issue(Job& job, const std::vector<Share>& shares, const std::vector<std::uint64_t>& sizes);
  void await(Clock::time_point deadline, const auto& done);
  void check(Clock::time_point deadline) const;
  void fail(const Outcome& cause);
  void update();

  const std::shared_ptr<Mesh> mesh_;
  const bool owned_;
  std::optional<cuda::Stream> stream_;
  std::optional<Packer> packer_;
  std::optional<cuda::Communicator> communicator_;  // Released first: that ends what the stream waits for.

  std::mutex mutex_;
  std::condition_variable_any started_;
  std::deque<std::shared_ptr<Job>> held_;  // In the stream's order.
  std::optional<Outcome> failure_;
  std::shared_ptr<Event> all_finished_;  // Set once every rank has finished our newest finished job.
};

Ring::Ring(std::shared_ptr<Mesh> mesh, const NcclConfig& config)
    : mesh_(std::move(mesh)), owned_(!config.borrowed) {
  if (config.buffer_bytes < least_buffer_bytes) {
    throw Error(Status::invalid_argument,
                fmt::format("the buffer needs at least {} bytes", least_buffer_bytes));
  }
  try {
    connect(config);
  } catch (const Error& error) {
    mesh_->fail(from_rank(mesh_->rank(), error.outcome()));
    throw;
  }
}

void Ring::connect(const NcclConfig& config) {
  const Clock::time_point deadline = mesh_->forming_deadline();
  const int version = cuda::load_nccl(!owned_);
  const cuda::Gpu& gpu = cuda::open_gpu(config.device);
  if (owned_) {
    stream_.emplace(gpu);
  } else {
    communicator_.emplace(gpu, static_cast<ncclComm*>(config.borrowed->communicator), mesh_->size(),
                          mesh_->rank());
    stream_.emplace(gpu, static_cast<CUstream_st*>(config.borrowed->stream));
  }
  packer_.emplace(*stream_, config.buffer_bytes);
  const cuda::CurrentContext current(gpu);
  const std::string id =
      mesh_->join(owned_ && mesh_->rank() == 0 ? cuda::make_nccl_id() : "", deadline).front();
  mesh_->exchange({},
                  {fmt::format("{} communicator of NCCL {} with a buffer of {} bytes",
                               owned_ ? "an owned" : "a borrowed", version, config.buffer_bytes)},
                  deadline);
  if (owned_) communicator_.emplace(gpu, id, mesh_->size(), mesh_->rank());
  await(deadline, [&] {
    if (Interruptible::interrupted()) throw Error(interrupted_outcome());
    return !communicator_->busy();
  });
}

void Ring::check(Clock::time_point deadline) const {
  if (const std::optional<Outcome> failure = mesh_->failure()) throw Error(*failure);
  std::ignore = communicator_->busy();
  if (Clock::now() >= deadline) throw Error(Status::timed_out, "NCCL did not finish in time");
}

void Ring::await(Clock::time_point deadline, const auto& done) {
  poll_until([&] {
    const bool result = done();
    check(deadline);
    return result;
  });
}

// The others hear of it first, because work that is aborted here can look finished there.
void Ring::fail(const Outcome& cause) {
  if (failure_) return;
  mesh_->fail(from_rank(mesh_->rank(), cause));
  failure_ = mesh_->failure();
  packer_->discard();
  mesh_->spread_failure();
  communicator_->abort();
}

std::shared_ptr<Job> Ring::start(std::uint64_t call, Plan plan) {
  std::unique_lock lock(mutex_);
  update();
  auto job = std::make_shared<Job>();
  job->call = call;
  job->deadline = mesh_->deadline();
  job->outcome = failure_;
  if (failure_) return job;  // The stream may be stuck, so nothing more goes on it.
  job->finished.emplace(stream_->gpu());
  Registry& registry = mesh_->hub().registry();
  packer_->prepare(job->source.emplace(registry, std::move(plan.source)));
  std::vector<std::uint64_t> sizes;
  for (Share& share : plan.shares) {
    Side& destination = job->destinations.emplace_back(registry, std::move(share.destination));
    packer_->prepare(destination);
    sizes.push_back(share.root == mesh_->rank() ? job->source->bytes() : destination.bytes());
  }
  lock.unlock();

  Outcome refusal;
  try {
    mesh_->exchange({call}, {plan.subject}, job->deadline);
  } catch (const Error& error) {
    refusal = error.outcome();
  }
  lock.lock();
  if (!refusal.landed() || failure_) {
    job->outcome = failure_.value_or(refusal);
    job->release();
    return job;
  }
  try {
    issue(*job, plan.shares, sizes);
  } catch (const Error& error) {
    fail(error.outcome());
  }
  try {
    job->finished->record(*stream_);
  } catch (const Error& error) {
    fail(error.outcome());
  }
  started_.notify_all();
  return held_.emplace_back(job);
}

// Each step gives every root a slice of the buffer, and is one group of NCCL calls.
void Ring::issue(Job& job, const std::vector<Share>& shares, const std::vector<std::uint64_t>& sizes) {
  if (shares.empty()) return;
  const Packer::Await await_event = [&](const cuda::Event& event) {
    await(job.deadline, [&] { return event.done(); });
  };
  const std::uint64_t slice = packer_->buffer().size() / shares.size() / slice_alignment * slice_alignment;
  for (std::uint64_t begin = 0; begin < std::ranges::max(sizes); begin += slice) {
    std::vector<cuda::NcclBroadcast> group;
    std::vector<std::pair<const std::byte*, std::size_t>> packed;
    for (std::size_t i = 0; i < shares.size(); ++i) {
      if (begin >= sizes[i]) continue;
      const cuda::Range range{begin, std::min(begin + slice, sizes[i])};
      const bool ours = shares[i].root == mesh_->rank();
      const Side& destination = job.destinations[i];
      std::byte* const spare = &packer_->buffer()[i * slice];
      std::byte* from = ours ? job.source->in_place(begin) : nullptr;
      if (ours && from == nullptr) packer_->pack(*job.source, range, from = spare, await_event);
      std::byte* to = destination.in_place(begin);
      if (to == nullptr) {
        to = ours ? from : spare;
        if (destination.bytes() > 0) packed.emplace_back(to, i);
      }
      group.push_back({shares[i].root, ours ? from : to, to, range.end - range.begin});
    }
    // A side that is used in place has not been looked at since we began to wait for the other ranks.
    if (job.revoked()) throw Error(Access::revoked_outcome());
    communicator_->broadcast(group, *stream_);
    await(job.deadline, [&] { return !communicator_->busy(); });
    for (const auto& [from, i] : packed)
      packer_->unpack(from, job.destinations[i], {begin, std::min(begin + slice, sizes[i])}, await_event);
  }
  packer_->flush(await_event);
}

void Ring::update() {
  while (!held_.empty()) {
    Job& job = *held_.front();
    bool finished = true;  // Also when the GPU has faulted, and so runs nothing more.
    try {
      finished = job.finished->done();
      if (!failure_) check(finished ? Clock::time_point::max() : job.deadline);
      // Only an abort keeps what is on the stream away from memory that its owner has taken back.
      if (!finished && std::ranges::any_of(held_, &Job::revoked)) throw Error(Access::revoked_outcome());
    } catch (const Error& error) {
      fail(error.outcome());
    }
    if (!finished) break;
    if (!job.outcome) job.outcome = failure_.value_or(job.revoked() ? Access::revoked_outcome() : Outcome());
    if (owned_ && !failure_) {
      all_finished_ = std::make_shared<Event>();
      mesh_->say({job.call, 1}, {}, Clock::time_point::max(),
                 [all = all_finished_](const Outcome&, const Bodies&) { all->set(); });
    }
    job.release();
    held_.pop_front();
  }
  // Our own stream runs out soon after the abort. A borrowed one may never.
  if (!failure_ || owned_) return;
  for (const auto& job : held_) job->outcome = failure_;
}

std::pair<std::optional<Outcome>, bool> Ring::state_of(const Job& job) {
  const std::lock_guard lock(mutex_);
  update();
  return {job.outcome, job.held()};
}

void Ring::watch(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (!stop.stop_requested()) {
    started_.wait(lock, stop, [&] { return !held_.empty(); });
    started_.wait_for(lock, stop, watch_period, [] { return false; });
    update();
  }
}

bool Ring::drained() {
  const std::lock_guard lock(mutex_);
  update();
  if (owned_ || !held_.empty()) return held_.empty();
  // Freeing waits for the stream, where the framework's own collective may wait for a dead rank.
  try {
    const cuda::Event reached(stream_->gpu());
    reached.record(*stream_);
    poll_until(
        [&, deadline = Clock::now() + closing_time] { return reached.done() || Clock::now() > deadline; });
    return reached.done();
  } catch (const Error&) {
    return true;  // A GPU that has faulted runs nothing more.
  }
}

void Ring::close() {
  const std::lock_guard lock(mutex_);
  try {
    // Destroying a communicator waits for the host's other ranks without a limit, and aborting it does not.
    if (owned_ && !failure_) {
      // An abort would fail a rank that is still at the last job.
      if (all_finished_) wait_for(mesh_->hub().reactor(), *all_finished_, mesh_->deadline());
      if (!mesh_->bid_farewell(Clock::now() + closing_time))
        throw Error(Status::peer_lost, "it has left the group");
      communicator_->finalize();
      await(mesh_->deadline(), [&] { return !communicator_->busy(); });
      communicator_->destroy();
    }
  } catch (const Error& error) {
    fail(error.outcome());  // So that the others abort too.
  }
  communicator_.reset();
  packer_.reset();
  stream_.reset();
}

class NcclFanout final : public GroupCompletion::State {
 public:
  NcclFanout(std::shared_ptr<Ring> ring, std::shared_ptr<Job> job)
      : ring_(std::move(ring)), job_(std::move(job)) {}

  std::optional<Outcome> poll() override { return ring_->state_of(*job_).first; }
  bool memory_held() override { return ring_->state_of(*job_).second; }

  bool wait_until(Clock::time_point deadline) override {
    bool ended = false;
    poll_until([&] { return (ended = poll().has_value()) || Clock::now() >= deadline; });
    return ended;
  }

 private:
  std::shared_ptr<Ring> ring_;
  std::shared_ptr<Job> job_;
};

void keep_for_ever(std::shared_ptr<Ring> ring) {
  log::warning("a borrowed stream has not finished its work, so its group's buffers are never freed");
  static std::mutex mutex;
  static auto& kept = *new std::vector<std::shared_ptr<Ring>>;
  const std::lock_guard lock(mutex);
  kept.push_back(std::move(ring));
}

class NcclBackEnd final : public BackEnd {
 public:
  NcclBackEnd(const std::shared_ptr<Mesh>& mesh, const NcclConfig& config)
      : ring_(std::make_shared<Ring>(mesh, config)),
        watchdog_([this](const std::stop_token& stop) { ring_->watch(stop); }) {}

  ~NcclBackEnd() override {
    watchdog_ = {};
    ring_->drained() ? ring_->close() : keep_for_ever(ring_);
  }

  Running start(std::uint64_t call, Plan plan) override {
    return std::make_shared<NcclFanout>(ring_, ring_->start(call, std::move(plan)));
  }

 private:
  std::shared_ptr<Ring> ring_;
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<BackEnd> open_nccl_back_end(const std::shared_ptr<Mesh>& mesh, const NcclConfig& config) {
  return std::make_unique<NcclBackEnd>(mesh, config);
}

}  // namespace kvferry::fanout
