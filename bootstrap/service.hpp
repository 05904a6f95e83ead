// The handlers of /health, /route, /rooms and /groups, with the token check and the long-polls. No sockets.
#pragma once

#include <memory>
#include <string>
#include <unordered_map>

#include "bootstrap/directory.hpp"
#include "bootstrap/http_server.hpp"
#include "bootstrap/meetings.hpp"
#include "bootstrap/routes.hpp"
#include "support/counters.hpp"
#include "support/secret.hpp"

namespace kvferry::bootstrap {

class Service {
 public:
  Service(const Secret& secret, bool embedded);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;

  /// They refer to this object.
  [[nodiscard]] Handlers handlers();
  void tick(Time now);

  /// Requests that lacked the token. Any thread may ask.
  [[nodiscard]] std::uint64_t refused_writes() const { return refused_writes_.value(); }

 private:
  using Reply = const std::shared_ptr<Exchange>&;
  using Method = void (Service::*)(const Request&, Reply);

  /// A client's latest long-poll.
  struct Poll {
    std::weak_ptr<Exchange> exchange{};  ///< Empty once it is answered.
    LeaseId lease = no_lease;
    Time since{};
  };
  using Polls = std::unordered_map<std::string, Poll>;

  Handler open(Method method);
  Handler guarded(Method method);
  [[nodiscard]] bool authorized(const Request& request) const;

  void put_route(const Request& request, Reply reply);
  void get_route(const Request& request, Reply reply);
  void update(const Request& request, Reply reply);
  void renew(const Request& request, Reply reply);
  void find(const Request& request, Reply reply);
  void abandon(const Request& request, Reply reply);
  void attend(const Request& request, Reply reply) { meetings_.attend(request, reply); }

  static void park(Poll& poll, Reply reply, LeaseId lease, Time now);
  void answer_sender(const std::string& id, bool even_if_empty = false);
  void answer_receiver(const std::string& id, bool even_if_empty = false);
  void answer_woken();

  Secret secret_;
  Routes routes_;
  Directory directory_;
  Meetings meetings_;
  Polls renewals_;
  Polls searches_;
  Counter refused_writes_;
};

}  // namespace kvferry::bootstrap
