#include <atomic>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "bootstrap/batches.hpp"
#include "bootstrap/client.hpp"
#include "bootstrap/http_client.hpp"

namespace kvferry::bootstrap {
namespace {

using Ticket = Locator::Ticket;
using Senders = Locator::Senders;

constexpr std::chrono::milliseconds retry_pause{50};
/// Past this many servers, those that are not in use are forgotten.
constexpr std::size_t max_unused_servers = 1024;

struct AddressHash {
  std::size_t operator()(const Address& address) const {
    return std::hash<std::string>()(address.host) ^ address.port;
  }
};

template <class Value>
using ByServer = std::unordered_map<Address, Value, AddressHash>;

/// What other threads may ask about a server. Its lock is never held for long.
class Board {
 public:
  Senders cached(const Address& server, RoomId room) const {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(server);
    if (found == entries_.end() || found->second.groups.empty()) return nullptr;
    return found->second.groups[room % found->second.groups.size()];
  }

  std::string trouble(const Address& server) const {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(server);
    return found == entries_.end() ? "" : found->second.trouble;
  }

  void set_groups(const Address& server, const std::vector<Group>& groups) {
    std::vector<Senders> shared;
    shared.reserve(groups.size());
    for (const Group& group : groups) shared.push_back(std::make_shared<const Group>(group));
    const std::lock_guard lock(mutex_);
    entries_[server].groups.swap(shared);
  }

  void set_trouble(const Address& server, const std::string& trouble) {
    const std::lock_guard lock(mutex_);
    entries_[server].trouble = trouble;
  }

  void erase(const Address& server) {
    const std::lock_guard lock(mutex_);
    entries_.erase(server);
  }

 private:
  struct Entry {
    std::vector<Senders> groups;
    std::string trouble;
  };

  mutable std::mutex mutex_;
  ByServer<Entry> entries_;
};

/// The searches at one server. One line long-polls; the other adds rooms meanwhile, and leaves outcomes.
class Searches {
 public:
  Searches(Loop& loop, const Address& server, const std::string& token, Board& board, Locator::Found on_found)
      : server_(server),
        board_(board),
        on_found_(std::move(on_found)),
        polls_(loop, server, "", [this] { return next_poll(); }),
        changes_(loop, server, token, [this] { return next_change(); }) {
    board_.set_trouble(server_, no_answer_yet(server_));
  }

  void add(Ticket ticket, RoomId room) {
    wanted_[room].insert(ticket);
    unsent_.insert(room);
    wake();
  }

  void remove(Ticket ticket, RoomId room) {
    const auto found = wanted_.find(room);
    if (found == wanted_.end() || found->second.erase(ticket) == 0 || !found->second.empty()) return;
    wanted_.erase(found);
    unsent_.erase(room);
    unwanted_.insert(room);
  }

  void leave(Ended ended) { outcomes_.add(std::move(ended)); }

  void wake() {
    polls_.wake();
    changes_.wake();
  }

  void last_try() { changes_.last_try(); }
  [[nodiscard]] bool delivered() const { return outcomes_.empty() || changes_.gave_up(); }
  [[nodiscard]] bool idle() const { return polls_.idle() && changes_.idle(); }

 private:
  std::optional<Call> next_poll() {
    if (wanted_.empty()) return std::nullopt;
    return call({id_, lease_, take_batch(unsent_), {}, true});
  }

  std::optional<Call> next_change() {
    if (!outcomes_.empty()) {
      // After a 401 they are dropped too: whoever lacks the secret has no say.
      return Call{"/rooms/abandon", encode(Endings{outcomes_.batch()}),
                  [this](unsigned, const std::string&) {
                    outcomes_.confirm();
                    board_.set_trouble(server_, "");
                  },
                  [this](const std::string& trouble) { board_.set_trouble(server_, trouble); }};
    }
    if (unsent_.empty() && unwanted_.empty()) return std::nullopt;
    return call({id_, lease_, take_batch(unsent_), take_batch(unwanted_), false});
  }

  Call call(const Search& search) {
    return {"/rooms/find", encode(search),
            [this, forgotten = search.forget](unsigned, const std::string& body) {
              // A room that is wanted again may have been added on the other line first.
              for (const RoomId room : forgotten) {
                if (wanted_.contains(room)) unsent_.insert(room);
              }
              on_answers(decode<Answers>(body));
            },
            [this](const std::string& trouble) {
              board_.set_trouble(server_, trouble);
              start_over(no_lease);
            }};
  }

  void on_answers(Answers answers) {
    board_.set_trouble(server_, "");
    board_.set_groups(server_, answers.every_room);
    for (auto& [room, senders] : answers.found) {
      conclude(room, std::make_shared<const Group>(std::move(senders)), {});
    }
    for (const auto& [room, outcome] : answers.ended) conclude(room, nullptr, outcome);
    if (answers.lease != lease_) start_over(answers.lease);
    wake();
  }

  void start_over(LeaseId lease) {
    lease_ = lease;
    for (const auto& [room, tickets] : wanted_) unsent_.insert(room);
  }

  void conclude(RoomId room, const Senders& senders, const Outcome& outcome) {
    const auto entry = wanted_.extract(room);
    if (entry.empty()) return;
    unsent_.erase(room);
    for (const Ticket ticket : entry.mapped()) on_found_(ticket, senders, outcome);
  }

  const Address server_;
  const std::string id_ = random_token();
  Board& board_;
  Locator::Found on_found_;
  LeaseId lease_ = no_lease;
  std::unordered_map<RoomId, std::unordered_set<Ticket>> wanted_;
  std::unordered_set<RoomId> unsent_;  ///< Of those that are wanted.
  std::unordered_set<RoomId> unwanted_;
  Outbox outcomes_;
  Line polls_;
  Line changes_;
};

}  // namespace

// All but the board belongs to the loop's thread.
class Locator::Impl {
 public:
  Impl(const Secret& secret, Found on_found)
      : token_(secret.prove(token_label)), on_found_(std::move(on_found)) {}

  void finish() {
    finishing_ = true;
    loop_.post([this] {
      for (auto& [server, searches] : servers_) searches.last_try();
    });
    loop_.finish([this] {
      return std::ranges::all_of(servers_, [](const auto& entry) { return entry.second.delivered(); });
    });
  }

  void locate(Ticket ticket, const Address& server, RoomId room) {
    loop_.post([=, this] { at(server).add(ticket, room); });
  }

  void forget(const Address& server) { board_.set_groups(server, {}); }

  void locate_again(Ticket ticket, const Address& server, RoomId room) {
    forget(server);
    loop_.post([=, this] {
      if (!pausing_.insert(ticket).second) return;
      loop_.post_after(retry_pause, [=, this] {
        if (pausing_.erase(ticket) > 0) at(server).add(ticket, room);
      });
    });
  }

  void abandon(Ticket ticket, const Address& server, RoomId room, const Outcome& outcome) {
    loop_.post([=, this, outcome = clipped(outcome)] {
      pausing_.erase(ticket);
      Searches& searches = at(server);
      searches.remove(ticket, room);
      // A duplicate's room belongs to another receiver, which must not be disturbed.
      if (!outcome.landed() && outcome.status != Status::duplicate) searches.leave({room, outcome});
      searches.wake();
    });
  }

  [[nodiscard]] const Board& board() const { return board_; }

 private:
  Searches& at(const Address& server) {
    if (const auto found = servers_.find(server); found != servers_.end()) return found->second;
    if (servers_.size() >= max_unused_servers) forget_unused();
    const auto report = [this](Ticket ticket, Senders senders, Outcome outcome) {
      if (!finishing_) on_found_(ticket, std::move(senders), std::move(outcome));
    };
    return servers_.try_emplace(server, loop_, server, token_, board_, report).first->second;
  }

  void forget_unused() {
    for (auto next = servers_.begin(); next != servers_.end();) {
      const auto entry = next++;
      if (!entry->second.idle()) continue;
      board_.erase(entry->first);
      servers_.erase(entry);
    }
  }

  const std::string token_;
  const Found on_found_;
  std::atomic<bool> finishing_ = false;
  Board board_;
  Loop loop_;
  ByServer<Searches> servers_;
  std::unordered_set<Ticket> pausing_;
};

Locator::Locator(const Secret& secret, Found on_found)
    : impl_(std::make_unique<Impl>(secret, std::move(on_found))) {}

Locator::~Locator() { impl_->finish(); }

Senders Locator::cached(const Address& server, RoomId room) const {
  return impl_->board().cached(server, room);
}

void Locator::forget(const Address& server) { impl_->forget(server); }

void Locator::locate(Ticket ticket, const Address& server, RoomId room) {
  impl_->locate(ticket, server, room);
}

void Locator::locate_again(Ticket ticket, const Address& server, RoomId room) {
  impl_->locate_again(ticket, server, room);
}

void Locator::abandon(Ticket ticket, const Address& server, RoomId room, const Outcome& outcome) {
  impl_->abandon(ticket, server, room, outcome);
}

std::string Locator::trouble(const Address& server) const { return impl_->board().trouble(server); }

}  // namespace kvferry::bootstrap
