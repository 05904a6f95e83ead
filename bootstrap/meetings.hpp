// The handler of /groups, where the ranks of a fan-out group learn each other's cards. No sockets.
#pragma once

#include <map>
#include <memory>
#include <string>

#include "bootstrap/http_server.hpp"
#include "bootstrap/protocol.hpp"

namespace kvferry::bootstrap {

/// A rank is present only while its long-poll waits, so nothing of an earlier run is left to mislead.
class Meetings {
 public:
  /// Throws Error for a bad body.
  void attend(const Request& request, const std::shared_ptr<Exchange>& reply);
  void tick(Time now);

 private:
  struct Seat {
    Attendance attendance;
    std::weak_ptr<Exchange> reply;
    Time since;
  };
  using Seats = std::map<std::uint32_t, Seat>;

  void leave(const Attendance& attendance, Time since);
  static Response roll_of(const Seats& seats);

  std::map<std::string, Seats> groups_;  // None is empty.
};

}  // namespace kvferry::bootstrap
