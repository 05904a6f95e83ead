// A decode rank's KV requests. Each is one room, with a window for each prefill rank that sends to this one.
#pragma once

#include <optional>
#include <unordered_map>

#include "control/intake.hpp"
#include "control/kv_overlap.hpp"
#include "control/kv_terms.hpp"

namespace kvferry::control {

class KvIntake final : public Intake {
 public:
  /// Throws Error for a bad layout.
  KvIntake(KvLayout layout, const Deadlines& deadlines, Actions& actions, NewWindows new_windows);

  /// These throw Error as KvReceiver's do.
  void stage(RequestId id, const KvRequest& request, Clock::time_point now);
  void grant(RequestId id, const KvPages& pages, Clock::time_point now);
  KvSettled settle(const Poll& agreed, Clock::time_point now);

 private:
  struct Source {
    WindowId window = no_window;
    std::optional<StageNote> note{};
    std::uint64_t bytes = 0;
    bool complete = false;
  };

  struct Request {
    RoomId room = 0;
    std::uint64_t tokens = 0;
    bool granted = false;
    wire::Bytes terms{};
    std::uint64_t expected_bytes = 0;
    std::optional<SenderSizes> senders{};
    std::vector<Source> sources{};  // By stage, and then TP rank. Only one until the senders are known.
    std::size_t present = 1;        // Of those, how many have not left.
    bool safe = true;
    std::uint32_t landed_end = 0;  // The model's layers below this one.
    Transport transport = Transport::automatic;
  };

  struct Owner {
    RequestId request = 0;
    std::size_t source = 0;
  };

  std::vector<Leg> legs(WindowId window, SenderSizes senders, Clock::time_point now) override;
  void stop_rooms(RequestId id, const Outcome& outcome, Clock::time_point now) override;
  void on_chunk(WindowId window, const Mark& mark, std::uint64_t bytes) override;
  void on_ended(WindowId window, const Outcome& outcome, Transport transport, Clock::time_point now) override;
  void on_left(WindowId window, bool safe, Clock::time_point now) override;

  void write_terms(Request& request, const KvPages& pages);
  [[nodiscard]] Leg leg_of(const Request& request, std::size_t source) const;
  static std::uint32_t layers_landed(const Request& request);

  const KvLayout layout_;
  const std::set<SharedPool> shared_pools_;
  KvTerms terms_;  // The same for every request, but for the tokens and pages.
  std::vector<Extent> regions_;
  std::unordered_map<RequestId, Request> requests_;
  std::unordered_map<WindowId, Owner> owners_;
};

}  // namespace kvferry::control
