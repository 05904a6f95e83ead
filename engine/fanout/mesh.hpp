// The links among a group's ranks, and rounds in which every rank says one thing to all.
#pragma once

#include <compare>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "control/agreement.hpp"
#include "engine/core.hpp"
#include "kvferry/detail/wire.hpp"
#include "kvferry/fanout.hpp"

namespace kvferry::fanout {

struct RoundId {
  std::uint64_t call = 0;  ///< Counts a group's collective calls.
  std::uint64_t step = 0;

  friend auto operator<=>(const RoundId&, const RoundId&) = default;
};

/// One rank's part in a round.
struct Word {
  std::string subject{};  ///< What the rank takes the round to be about. All must agree.
  wire::Bytes body{};
  Outcome outcome{};  ///< A failure fails the round on every rank.

  static auto members(auto& self) { return std::tie(self.subject, self.body, self.outcome); }
};

/// By rank.
using Bodies = std::vector<wire::Bytes>;

/// Any thread may call anything, with no mutex held. Callbacks run on any thread, perhaps inside the call.
class Mesh final : public Guest, public std::enable_shared_from_this<Mesh> {
 public:
  using Heard = std::function<void(const Outcome&, const Bodies&)>;

  Mesh(std::shared_ptr<EngineCore> core, const GroupConfig& config);

  /// Meets the other ranks and links to them. Gives each rank's `note`. Throws Error.
  std::vector<std::string> join(const std::string& note, Clock::time_point deadline);
  /// Ends this rank's calls. True if every rank has done so by the deadline.
  bool bid_farewell(Clock::time_point deadline);
  /// The last call.
  void leave();

  std::uint64_t next_call() { return ++calls_; }
  /// Calls back once. Unless the group breaks, the outcome is the same on every rank.
  void say(RoundId round, const Word& word, Clock::time_point deadline, Heard heard);
  /// The same, but it blocks, and throws Error.
  Bodies exchange(RoundId round, const Word& word, Clock::time_point deadline);

  /// Fails every open and later round, on all ranks. The first cause counts.
  void fail(const Outcome& cause);
  /// After a failure: returns once every rank that still answers knows of it.
  void spread_failure();
  [[nodiscard]] std::optional<Outcome> failure() const;

  [[nodiscard]] Rank rank() const { return config_.rank; }
  [[nodiscard]] Rank size() const { return config_.size; }
  [[nodiscard]] Clock::time_point deadline() const { return deadline_after(config_.timeout); }
  [[nodiscard]] Clock::time_point forming_deadline() const { return deadline_after(config_.forming_timeout); }
  [[nodiscard]] std::shared_ptr<Link> link_to(Rank rank) const;
  [[nodiscard]] Hub& hub() const { return core_->hub(); }

  void on_message(std::span<const std::byte> message) override;
  void on_link_closed(LinkId link, const Outcome& cause) override;
  void tick() override;

 private:
  enum class Kind : std::uint8_t { word, failure };

  static constexpr RoundId farewell{~std::uint64_t{0}};

  struct Member {
    std::uint64_t id = 0;
    std::shared_ptr<Link> link{};
    bool left = false;
  };

  struct Round {
    std::map<Rank, Word> words{};
    Clock::time_point deadline = Clock::time_point::max();
    Heard heard{};  ///< Empty until this rank has spoken.
  };

  void tell_others(Kind kind, RoundId round, const Word& word);
  void await_delivery();
  void finish_rounds(std::unique_lock<std::mutex>& lock);
  [[nodiscard]] std::optional<Outcome> outcome_of(const Round& round) const;
  Outcome await_others(const std::function<void(Link&, std::function<void(const Outcome&)>)>& ask,
                       Clock::time_point deadline);

  const std::shared_ptr<EngineCore> core_;
  const GroupConfig config_;
  const std::uint64_t id_ = random_number();  // Messages name it, so none of an earlier group is heard.
  std::atomic<std::uint64_t> calls_ = 0;
  std::atomic<bool> leaving_ = false;
  std::atomic<bool> all_left_ = false;
  Event parted_;

  mutable std::mutex mutex_;
  std::vector<Member> members_;
  std::map<RoundId, Round> rounds_;
  std::optional<Outcome> failure_;
};

}  // namespace kvferry::fanout
