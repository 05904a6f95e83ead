#include "engine/fanout/mesh.hpp"

#include <fmt/format.h>

#include <sstream>

#include "bootstrap/client.hpp"
#include "bootstrap/meet.hpp"
#include "engine/waiting.hpp"

namespace kvferry::fanout {
namespace {

constexpr std::size_t quoted_subject_bytes = 600;

// A failure that is only the echo of another rank's comes second.
Outcome judge(const std::map<Rank, Word>& words) {
  for (const bool echoes : {false, true}) {
    for (const auto& [rank, word] : words) {
      if (!word.outcome.landed() && (word.outcome.status == Status::peer_lost) == echoes)
        return from_rank(rank, word.outcome);
    }
  }
  const std::string& first = words.begin()->second.subject;
  for (const auto& [rank, word] : words) {
    if (word.subject == first) continue;
    return {Status::mismatch,
            fmt::format("rank 0 called for {}; but rank {} for {}", first.substr(0, quoted_subject_bytes),
                        rank, word.subject.substr(0, quoted_subject_bytes))};
  }
  return {};
}

}  // namespace

Mesh::Mesh(std::shared_ptr<EngineCore> core, const GroupConfig& config)
    : core_(std::move(core)), config_(config), members_(config.size) {}

std::vector<std::string> Mesh::join(const std::string& note, Clock::time_point deadline) {
  core_->admit(shared_from_this());
  const std::string card = fmt::format("{} {} {}", hub().address().text(), id_, note);
  const std::vector<std::string> cards =
      bootstrap::meet(bootstrap::parse_url(config_.bootstrap), hub().secret(),
                      {config_.name, size(), rank(), card}, deadline);
  std::vector<std::string> notes(size());
  for (Rank other = 0; other < size(); ++other) {
    std::string address;
    std::uint64_t id = 0;
    std::istringstream(cards[other]) >> address >> id >> notes[other];
    if (other == rank()) continue;
    std::shared_ptr<Link> link = hub().link_to(parse_address(address).text());
    const std::lock_guard lock(mutex_);
    members_[other].id = id;
    members_[other].link = std::move(link);
  }
  const Outcome linked =
      await_others([](Link& link, auto done) { link.when_open(std::move(done)); }, deadline);
  if (!linked.landed()) fail(linked);
  if (!linked.landed()) throw Error(linked);
  return notes;
}

bool Mesh::bid_farewell(Clock::time_point deadline) {
  if (!leaving_.exchange(true)) {
    say(farewell, {}, Clock::time_point::max(), [this](const Outcome& outcome, const Bodies&) {
      all_left_ = outcome.landed();
      parted_.set();
    });
  }
  return wait_for(hub().reactor(), parted_, deadline) && all_left_;
}

void Mesh::leave() {
  bid_farewell(Clock::now());
  await_delivery();
  core_->dismiss(*this);
}

void Mesh::spread_failure() {
  if (const std::optional<Outcome> cause = failure()) tell_others(Kind::failure, {}, {.outcome = *cause});
  await_delivery();
}

// The answer to a question shows that what went before it has arrived.
void Mesh::await_delivery() {
  await_others(
      [](Link& link, const auto& done) {
        if (link.transport() == Transport::automatic) return done({});
        link.describe({0}, [done](const Outcome& outcome, const auto&) { done(outcome); });
      },
      deadline_after(hub().config().deadlines.fence));
}

Outcome Mesh::await_others(const std::function<void(Link&, std::function<void(const Outcome&)>)>& ask,
                           Clock::time_point deadline) {
  struct Answer {
    Outcome outcome;
    Event given;
  };
  Outcome first_failure;
  for (Rank other = 0; other < size(); ++other) {
    const std::shared_ptr<Link> link = other == rank() ? nullptr : link_to(other);
    if (!link) continue;
    const auto answer = std::make_shared<Answer>();
    ask(*link, [answer](const Outcome& outcome) {
      answer->outcome = outcome;
      answer->given.set();
    });
    const Outcome outcome = hub().reactor().wait(answer->given, deadline)
                                ? answer->outcome
                                : Outcome{Status::timed_out, "its engine did not answer in time"};
    if (first_failure.landed() && !outcome.landed()) first_failure = from_rank(other, outcome);
  }
  return first_failure;
}

std::shared_ptr<Link> Mesh::link_to(Rank rank) const {
  if (rank == config_.rank) return hub().link_to(hub().address().text());
  const std::lock_guard lock(mutex_);
  return members_[rank].link;
}

void Mesh::tell_others(Kind kind, RoundId round, const Word& word) {
  std::unique_lock lock(mutex_);
  const std::vector<Member> members = members_;
  lock.unlock();
  for (const Member& member : members) {
    if (member.link) member.link->send(wire::encode(Guest::mark, member.id, rank(), kind, round, word));
  }
}

void Mesh::on_message(std::span<const std::byte> message) {
  wire::Reader in(message);
  std::uint64_t addressee = 0;
  in(addressee);
  if (addressee != id_) return;
  Rank from = 0;
  Kind kind{};
  RoundId round;
  Word word;
  in(from, kind, round, word);
  if (from >= size()) throw Error(Status::mismatch, "the peer broke the wire protocol");

  std::unique_lock lock(mutex_);
  if (failure_) return;
  if (kind == Kind::word) {
    rounds_[round].words[from] = std::move(word);
    if (round == farewell) members_[from].left = true;
  } else if (!word.outcome.landed()) {
    failure_ = word.outcome;
  }
  finish_rounds(lock);
}

void Mesh::say(RoundId round, const Word& word, Clock::time_point deadline, Heard heard) {
  if (!failure()) tell_others(Kind::word, round, word);
  std::unique_lock lock(mutex_);
  Round& open = rounds_[round];
  open.words[rank()] = word;
  open.deadline = deadline;
  open.heard = std::move(heard);
  finish_rounds(lock);
}

Bodies Mesh::exchange(RoundId round, const Word& word, Clock::time_point deadline) {
  struct Result {
    Outcome outcome;
    Bodies bodies;
    Event known;
  };
  const auto result = std::make_shared<Result>();
  Reactor& reactor = hub().reactor();
  std::optional<Reactor::Waiter> waiter(std::in_place, reactor);
  say(round, word, deadline, [result](const Outcome& outcome, const Bodies& bodies) {
    result->outcome = outcome;
    result->bodies = bodies;
    result->known.set();
  });
  if (!wait_for(reactor, waiter, result->known)) {
    fail(from_rank(rank(), interrupted_outcome()));
    reactor.wait(result->known);
  }
  if (!result->outcome.landed()) throw Error(result->outcome);
  return std::move(result->bodies);
}

std::optional<Outcome> Mesh::outcome_of(const Round& round) const {
  if (!round.heard) return std::nullopt;
  if (failure_) return failure_;
  if (round.words.size() == size()) return judge(round.words);
  for (Rank other = 0; other < size(); ++other) {
    if (members_[other].left && !round.words.contains(other))
      return Outcome{Status::peer_lost, fmt::format("rank {} has left the group", other)};
  }
  return std::nullopt;
}

void Mesh::finish_rounds(std::unique_lock<std::mutex>& lock) {
  std::vector<std::pair<Outcome, Round>> ended;
  for (auto next = rounds_.begin(); next != rounds_.end();) {
    const auto entry = next++;
    if (auto outcome = outcome_of(entry->second))
      ended.emplace_back(std::move(*outcome), std::move(rounds_.extract(entry).mapped()));
  }
  lock.unlock();
  for (auto& [outcome, round] : ended) {
    Bodies bodies(size());
    for (auto& [from, word] : round.words) bodies[from] = std::move(word.body);
    round.heard(outcome, bodies);
  }
}

void Mesh::fail(const Outcome& cause) {
  std::unique_lock lock(mutex_);
  if (failure_) return;
  failure_ = cause;
  lock.unlock();
  tell_others(Kind::failure, {}, {.outcome = cause});
  lock.lock();
  finish_rounds(lock);
}

std::optional<Outcome> Mesh::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Mesh::on_link_closed(LinkId link, const Outcome& cause) {
  std::unique_lock lock(mutex_);
  const auto lost = std::ranges::find_if(members_, [&](const Member& member) {
    return member.link && member.link->id() == link && !member.left;
  });
  if (lost == members_.end()) return;
  lock.unlock();
  fail(from_rank(static_cast<Rank>(lost - members_.begin()), cause));
}

void Mesh::tick() {
  const Clock::time_point now = Clock::now();
  std::unique_lock lock(mutex_);
  const auto late =
      std::ranges::find_if(rounds_, [&](const auto& entry) { return entry.second.deadline <= now; });
  if (late == rounds_.end()) return;
  std::vector<Rank> silent;
  for (Rank other = 0; other < size(); ++other) {
    if (!late->second.words.contains(other)) silent.push_back(other);
  }
  lock.unlock();
  fail({Status::timed_out,
        fmt::format("rank {} did not take part in a collective call in time", fmt::join(silent, ", "))});
}

}  // namespace kvferry::fanout
