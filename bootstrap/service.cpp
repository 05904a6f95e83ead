#include "bootstrap/service.hpp"

#include <fmt/core.h>

#include <bit>
#include <charconv>

#include "support/log.hpp"
#include "support/text.hpp"

namespace kvferry::bootstrap {
namespace {

Response json(std::string body, unsigned status = 200) {
  return {status, std::move(body), "application/json"};
}

std::string parameter(const Request& request, const std::string& name) {
  const auto found = request.query.find(name);
  return found == request.query.end() ? "" : found->second;
}

std::optional<std::int64_t> integer(std::string_view text) {
  const std::string digits = trimmed(text);
  std::int64_t number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error != std::errc() || end != digits.data() + digits.size()) return std::nullopt;
  return number;
}

}  // namespace

// Half the range, so that counting up never wraps to no_lease.
Service::Service(const Secret& secret, bool embedded)
    : secret_(secret), directory_(embedded, random_number() / 2) {}

Handlers Service::handlers() {
  Handlers handlers;
  handlers["/health"]["GET"] = [](const Request&, Reply reply) { reply->respond({200, "OK"}); };
  handlers["/route"]["GET"] = open(&Service::get_route);
  handlers["/route"]["PUT"] = guarded(&Service::put_route);
  handlers["/rooms"]["POST"] = guarded(&Service::update);
  handlers["/rooms/renew"]["POST"] = guarded(&Service::renew);
  handlers["/rooms/find"]["POST"] = open(&Service::find);
  handlers["/rooms/abandon"]["POST"] = guarded(&Service::abandon);
  handlers["/groups"]["POST"] = guarded(&Service::attend);
  return handlers;
}

Handler Service::open(Method method) {
  return [this, method](const Request& request, Reply reply) {
    (this->*method)(request, reply);
    answer_woken();
  };
}

Handler Service::guarded(Method method) {
  return [this, handler = open(method)](const Request& request, Reply reply) {
    if (authorized(request)) return handler(request, reply);
    refused_writes_.add();
    // Ever more rarely, so that a client that keeps trying cannot fill the log.
    const auto level = std::has_single_bit(refused_writes()) ? log::Level::warning : log::Level::debug;
    log::at(level, "bootstrap server: refused a write from {} without the right token ({} so far); {}",
            request.client, refused_writes(), Secret::remedy);
    const auto remedy = fmt::format(
        "this needs 'Authorization: Bearer TOKEN', with the token that 'kvferry token' prints; {}",
        Secret::remedy);
    reply->respond({.status = 401, .body = remedy, .headers = {{"WWW-Authenticate", "Bearer"}}});
  };
}

bool Service::authorized(const Request& request) const {
  constexpr std::string_view scheme = "bearer ";
  const std::string credentials = folded(request.authorization);
  return credentials.starts_with(scheme) &&
         secret_.verify(token_label, trimmed(credentials.substr(scheme.size())));
}

// The status codes of /route are those that TokenSpeed's clients expect.
void Service::put_route(const Request& request, Reply reply) {
  try {
    routes_.put(decode<Registration>(request.body), request.time);
    reply->respond({200, "OK"});
  } catch (const Error& error) {
    reply->respond({500, printable(error.what())});
  }
}

void Service::get_route(const Request& request, Reply reply) {
  const std::string rank_text = parameter(request, "engine_rank");
  const std::string group_text = parameter(request, "target_dp_group");
  if (rank_text.empty() || group_text.empty()) {
    return reply->respond({400, "engine_rank and target_dp_group are both needed"});
  }
  const auto rank = integer(rank_text);
  const auto group = integer(group_text);
  if (!rank || !group) return reply->respond({500, "engine_rank and target_dp_group must be integers"});

  const std::string name = parameter(request, "node");
  const Node* registered = routes_.find(name);
  const std::optional<Node> node = registered != nullptr ? *registered : directory_.node(name);
  if (rank == -1 && group == -1) {
    return reply->respond(json(encode_sizes(node ? std::optional(node->facts) : std::nullopt)));
  }
  if (!node || !node->ranks.contains({*group, *rank})) {
    return reply->respond({500, fmt::format("rank {} of DP group {} has not registered", *rank, *group)});
  }
  reply->respond(json(encode_route(node->ranks.at({*group, *rank}))));
}

void Service::update(const Request& request, Reply reply) {
  const Endings refused = directory_.update(decode<Update>(request.body), request.time);
  reply->respond(json(encode(refused), refused.ended.empty() ? 200 : 409));
}

void Service::renew(const Request& request, Reply reply) {
  const auto renewal = decode<Renewal>(request.body);
  const std::string& id = renewal.sender.id;
  directory_.renew(renewal, request.time);
  park(renewals_[id], reply, renewal.lease, request.time);
  // A sender that closes or is killed frees its rank at once, unless it has since renewed elsewhere.
  reply->on_hang_up([this, id, since = request.time] {
    const auto latest = renewals_.find(id);
    if (latest == renewals_.end() || latest->second.since != since) return;
    renewals_.erase(latest);
    directory_.leave(id);
  });
  answer_sender(id);
}

void Service::find(const Request& request, Reply reply) {
  const auto search = decode<Search>(request.body);
  directory_.search(search, request.time);
  if (search.wait) {
    park(searches_[search.id], reply, search.lease, request.time);
  } else {
    reply->respond(json(encode(directory_.take_answers(search.id))));
  }
  answer_receiver(search.id);
}

void Service::abandon(const Request& request, Reply reply) {
  directory_.abandon(decode<Endings>(request.body), request.time);
  reply->respond({200, "OK"});
}

void Service::park(Poll& poll, Reply reply, LeaseId lease, Time now) {
  if (const auto earlier = poll.exchange.lock()) earlier->respond({410, "a later long-poll has the same id"});
  poll = {reply, lease, now};
}

void Service::answer_sender(const std::string& id, bool even_if_empty) {
  const auto poll = renewals_.find(id);
  if (poll == renewals_.end() || !(even_if_empty || directory_.has_news(id, poll->second.lease))) return;
  if (const auto exchange = std::exchange(poll->second.exchange, {}).lock()) {
    exchange->respond(json(encode(directory_.take_news(id))));
  }
}

void Service::answer_receiver(const std::string& id, bool even_if_empty) {
  const auto poll = searches_.find(id);
  if (poll == searches_.end() || !(even_if_empty || directory_.has_answers(id, poll->second.lease))) return;
  if (const auto exchange = std::exchange(poll->second.exchange, {}).lock()) {
    exchange->respond(json(encode(directory_.take_answers(id))));
  }
}

void Service::answer_woken() {
  for (const std::string& id : directory_.take_woken_senders()) answer_sender(id);
  for (const std::string& id : directory_.take_woken_receivers()) answer_receiver(id);
}

void Service::tick(Time now) {
  routes_.expire(now);
  meetings_.tick(now);
  directory_.expire(now);
  for (const auto& [id, poll] : renewals_) {
    if (poll.since + hold_time <= now) answer_sender(id, true);
  }
  for (const auto& [id, poll] : searches_) {
    if (poll.since + hold_time <= now) answer_receiver(id, true);
  }
  for (Polls* polls : {&renewals_, &searches_}) {
    std::erase_if(*polls, [&](const auto& entry) { return entry.second.since + lease_time <= now; });
  }
}

}  // namespace kvferry::bootstrap
