#include <fmt/core.h>

#include <atomic>
#include <mutex>
#include <unordered_set>
#include <utility>

#include "bootstrap/batches.hpp"
#include "bootstrap/client.hpp"
#include "bootstrap/http_client.hpp"

namespace kvferry::bootstrap {
namespace {

Sender describe(const SenderConfig& config, const Address& address) {
  const Sender sender{random_token(), address.text(), config.node,    config.tp_size, config.tp_rank,
                      config.dp_size, config.dp_rank, config.pp_size, config.pp_rank};
  return decode<Renewal>(encode(Renewal{sender})).sender;  // Throws now what the server would answer later.
}

}  // namespace

// One line renews the lease by long-polling, which also brings the news. The other carries claims and
// releases.
class Publisher::Impl {
 public:
  Impl(const SenderConfig& config, const Address& address, const Secret& secret, RoomEnded on_ended)
      : server_(parse_url(config.bootstrap)),
        sender_(describe(config, address)),
        on_ended_(std::move(on_ended)),
        trouble_(no_answer_yet(server_)),
        renewals_(loop_, server_, secret.prove(token_label), [this] { return next_renewal(); }),
        updates_(loop_, server_, secret.prove(token_label), [this] { return next_update(); }) {}

  void start() {
    loop_.post([this] { renewals_.wake(); });
  }

  void finish() {
    finishing_ = true;
    loop_.post([this] { updates_.last_try(); });
    loop_.finish([this] {
      const std::lock_guard lock(mutex_);
      return releases_.empty() || updates_.gave_up();
    });
  }

  void claim(RoomId room) {
    if (owner_) return;
    const std::lock_guard lock(mutex_);
    if (owner_ || !open_.insert(room).second) return;
    unsent_.insert(room);
    wake_updates();
  }

  void release(RoomId room, const Outcome& outcome) {
    if (owner_) return;
    const std::lock_guard lock(mutex_);
    if (open_.erase(room) == 0) return;  // The server has refused or ended it.
    unsent_.erase(room);
    releases_.add({room, clipped(outcome)});
    wake_updates();
  }

  std::string trouble() const {
    const std::lock_guard lock(mutex_);
    return trouble_;
  }

 private:
  // Needs the lock.
  void wake_updates() {
    if (!std::exchange(updates_awake_, true)) loop_.post([this] { updates_.wake(); });
  }

  std::optional<Call> next_renewal() {
    return Call{"/rooms/renew", encode(Renewal{sender_, lease_}),
                [this](unsigned status, const std::string& body) {
                  if (status != 401) return on_news(decode<News>(body));
                  refuse_all();
                  throw Error(Status::unauthorized, fmt::format("it refuses our token; {}", Secret::remedy));
                },
                [this](const std::string& trouble) {
                  lease_ = no_lease;  // News may have been lost with the reply.
                  const std::lock_guard lock(mutex_);
                  trouble_ = trouble;
                }};
  }

  void on_news(const News& news) {
    {
      const std::lock_guard lock(mutex_);
      trouble_.clear();
      owner_ = news.owner;
      if (news.owner) open_.clear();
      if (std::exchange(lease_, news.lease) != news.lease) {
        unsent_ = open_;
        wake_updates();
      }
    }
    report(news.ended);
  }

  std::optional<Call> next_update() {
    Update update{sender_};
    {
      const std::lock_guard lock(mutex_);
      update.claim = take_batch(unsent_);
      update.release = releases_.batch();
      updates_awake_ = !update.claim.empty() || !update.release.empty();
      if (!updates_awake_) return std::nullopt;
    }
    return Call{"/rooms", encode(update),
                [this](unsigned status, const std::string& body) {
                  if (status == 401) {
                    refuse_all();
                  } else {
                    report(decode<Endings>(body).ended);
                  }
                  const std::lock_guard lock(mutex_);
                  releases_.confirm();
                  if (status != 401) trouble_.clear();
                },
                [this, claims = update.claim](const std::string& trouble) {
                  const std::lock_guard lock(mutex_);
                  trouble_ = trouble;
                  for (const RoomId room : claims) {
                    if (open_.contains(room)) unsent_.insert(room);
                  }
                }};
  }

  void refuse_all() {
    const Outcome refusal{
        Status::unauthorized,
        fmt::format("the bootstrap server at {} holds another secret; {}", server_.text(), Secret::remedy)};
    std::vector<Ended> refused;
    {
      const std::lock_guard lock(mutex_);
      owner_ = false;
      for (const RoomId room : open_) refused.push_back({room, refusal});
    }
    report(refused);
  }

  void report(const std::vector<Ended>& endings) {
    for (const auto& [room, outcome] : endings) {
      std::unique_lock lock(mutex_);
      const bool was_open = open_.erase(room) > 0;
      unsent_.erase(room);
      lock.unlock();
      if ((was_open || owner_) && !finishing_) on_ended_(room, outcome);
    }
  }

  const Address server_;
  const Sender sender_;
  const RoomEnded on_ended_;
  std::atomic<bool> owner_ = false;
  std::atomic<bool> finishing_ = false;

  mutable std::mutex mutex_;
  std::unordered_set<RoomId> open_;
  std::unordered_set<RoomId> unsent_;  ///< Of those that are open.
  Outbox releases_;
  bool updates_awake_ = false;  ///< The line will ask for the next update by itself.
  std::string trouble_;

  Loop loop_;
  LeaseId lease_ = no_lease;
  Line renewals_;
  Line updates_;
};

Publisher::Publisher(const SenderConfig& config, const Address& address, const Secret& secret,
                     RoomEnded on_ended)
    : impl_(std::make_unique<Impl>(config, address, secret, std::move(on_ended))) {
  impl_->start();
}

Publisher::~Publisher() { impl_->finish(); }

void Publisher::claim(RoomId room) { impl_->claim(room); }
void Publisher::release(RoomId room, const Outcome& outcome) { impl_->release(room, outcome); }
std::string Publisher::trouble() const { return impl_->trouble(); }

}  // namespace kvferry::bootstrap
