// The rules behind /rooms: who has claimed a room, and how it ended. No I/O and no clock.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "bootstrap/protocol.hpp"
#include "bootstrap/routes.hpp"
#include "bootstrap/watchers.hpp"

namespace kvferry::bootstrap {

struct DirectoryLimits {
  std::size_t senders = 16384;
  std::size_t receivers = 65536;
  std::size_t open_rooms = 262144;
  std::size_t searches = 262144;
  std::size_t outcomes = 131072;
};

class Directory {
 public:
  static constexpr std::chrono::minutes outcome_lifetime{2};

  /// Leases count up from `seed`, which must differ from one run of the server to the next.
  Directory(bool embedded, LeaseId seed, const DirectoryLimits& limits = {});

  /// Returns the claims that are refused. This and renew() throw Error if there are too many senders.
  Endings update(const Update& update, Time now);
  void renew(const Renewal& renewal, Time now);
  /// Ends a sender's lease, and with it its claims. They leave no outcome: another sender may take over.
  void leave(const std::string& id);
  /// Whether there is something to tell a sender that believes it holds `lease`.
  [[nodiscard]] bool has_news(const std::string& id, LeaseId lease) const;
  News take_news(const std::string& id);

  /// Throws Error if there are too many receivers.
  void search(const Search& search, Time now);
  void abandon(const Endings& endings, Time now);
  [[nodiscard]] bool has_answers(const std::string& id, LeaseId lease) const {
    return watchers_.has_answers(id, lease);
  }
  Answers take_answers(const std::string& id);

  /// Those who may have got something to collect since the last call.
  std::set<std::string> take_woken_senders() { return std::exchange(woken_, {}); }
  std::set<std::string> take_woken_receivers() { return watchers_.take_woken(); }

  /// The live senders of that name, as /route shows them.
  [[nodiscard]] std::optional<Node> node(const std::string& name) const;
  void expire(Time now);

 private:
  struct Lease {
    std::shared_ptr<const Sender> sender{};
    LeaseId id = no_lease;
    Time expires{};
    bool owner = false;
    std::unordered_set<RoomId> rooms{};  ///< Claimed and not yet released.
    std::deque<Ended> news{};
  };

  struct Claim {
    std::shared_ptr<const Sender> sender;
    bool landed = false;
  };
  /// At least one, all from one DP group of one node.
  using Claims = std::vector<Claim>;

  struct Due {
    Time time;
    RoomId room = 0;
  };

  Lease& admit(const Sender& sender, Time now);
  void offer_ownership(Lease& lease);
  std::optional<Outcome> claim(Lease& lease, RoomId room);
  void release(Lease& lease, const Ended& ended, Time now);
  void end(const Ended& ended, const Lease* cause, Time now);
  void tell(Lease& lease, const Ended& ended);
  void answer_watchers(RoomId room);
  void erase_if_unheld(RoomId room);
  void forget_oldest_outcome();
  [[nodiscard]] std::optional<Outcome> outcome_for_latecomer(RoomId room) const;

  bool embedded_;
  LeaseId last_lease_;
  DirectoryLimits limits_;
  std::unordered_map<std::string, Lease> leases_;
  std::unordered_map<std::string, std::string> ids_by_address_;
  std::set<std::string> woken_;
  Watchers watchers_;

  std::unordered_map<RoomId, Claims> open_;
  /// Rooms that have landed on some ranks and that no other rank has claimed, as after a restart.
  std::deque<Due> unheld_;
  std::unordered_map<RoomId, Outcome> outcomes_;
  std::deque<Due> outcomes_by_age_;

  /// An embedded server's node, by DP and TP rank, and its addresses while no rank is missing.
  std::map<std::pair<std::uint32_t, std::uint32_t>, Lease*> owners_;
  std::vector<Group> every_room_;
};

}  // namespace kvferry::bootstrap
