// Two lanes joined to each other, with what a link would put around them.
#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "fake_verbs.hpp"
#include "support/counters.hpp"
#include "transport/lane.hpp"
#include "transport/verbs/fabric.hpp"

namespace kvferry::test {

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = kib * kib;

/// For what raises no event. Fails the test if `done` does not come true.
void spin_until(const std::function<bool()>& done);

struct Heard {
  std::vector<Arrival> arrivals;
  std::map<TransferId, Outcome> ended;
  std::vector<Outcome> failures;
  std::vector<bool> closed;
  std::vector<TransferId> let_go;
  std::vector<std::string> order;  ///< "arrival", "ended", "failure", "closed" or "let go".
};

class Host final : public LaneHost {
 public:
  void on_arrival(Arrival arrival) override;
  void on_ended(TransferId transfer, Outcome outcome) override;
  void on_failure(Outcome cause) override;
  void on_closed(bool fenced) override;
  void on_let_go(TransferId transfer);

  [[nodiscard]] Heard heard() const;
  /// Fails the test if `done` does not come true.
  Heard wait(const std::function<bool(const Heard&)>& done) const;

 private:
  void note(const char* what, const std::function<void()>& change);

  mutable std::mutex mutex_;
  mutable std::condition_variable changed_;
  Heard heard_;
};

/// One engine's part, with one region of random bytes.
struct Side {
  /// A null table means the real library.
  Side(const verbs::Api* api, const VerbsConfig& config, std::size_t bytes);

  Counters counters;
  std::vector<std::byte> memory;
  std::unique_ptr<Fabric> fabric;
  Registry registry;
  RegionFacts region;
  std::shared_ptr<Host> host = std::make_shared<Host>();
  std::shared_ptr<DirectLane> lane;
};

struct Piece {
  std::uint64_t local = 0;
  std::uint64_t remote = 0;
  std::uint64_t length = 0;
};

/// `count` pieces that are neighbours on neither side.
std::vector<Piece> scattered(std::size_t count, std::size_t length);

struct RigConfig {
  VerbsConfig near{};
  VerbsConfig far{};
  std::size_t bytes = 4 * mib;
  bool started = true;
};

/// Transfers go from `near`. Until run_reactor(), nothing is driven but by settle().
struct Rig {
  explicit Rig(const FakeVerbs* fake, const RigConfig& config = {});
  Rig(const Rig&) = delete;
  Rig& operator=(const Rig&) = delete;
  ~Rig();

  void start(Side& side);
  void run_reactor();
  /// Drives both lanes until they are idle.
  void settle();

  /// The result lasts as long as the lane holds the transfer. Ids count up from 1.
  std::weak_ptr<Transfer> write(const std::vector<Piece>& pieces, Mark mark = {});
  std::weak_ptr<Transfer> read(const std::vector<Piece>& pieces);
  std::shared_ptr<Transfer> prepare(Direction direction, const std::vector<Piece>& pieces, Mark mark = {});
  [[nodiscard]] bool same(const std::vector<Piece>& pieces) const;

  const std::optional<verbs::Api> api;
  Side near;
  Side far;
  Reactor reactor;
  TransferId last_id = 0;
};

/// Seeded writes, marked writes and reads, all open at once, checked byte for byte. The reactor must run.
void check_mixed_traffic(Rig& rig, int transfers);

}  // namespace kvferry::test
