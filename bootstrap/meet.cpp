#include "bootstrap/meet.hpp"

#include <fmt/format.h>

#include <condition_variable>
#include <mutex>

#include "bootstrap/http_client.hpp"
#include "support/interrupt.hpp"

namespace kvferry::bootstrap {

std::vector<std::string> meet(const Address& server, const Secret& secret, const Attendance& attendance,
                              Time deadline) {
  const std::string body = encode(attendance);
  decode<Attendance>(body);  // The server would refuse it too, but only the deadline would tell.

  std::mutex mutex;
  std::condition_variable changed;
  bool ended = false;
  Roll roll;
  Outcome outcome{Status::timed_out, fmt::format("not all ranks came to {} in time", server.text())};
  const auto on_reply = [&](unsigned status, const std::string& reply) {
    const std::lock_guard lock(mutex);
    if (status == 200) roll = decode<Roll>(reply);
    if (status == 401) {
      outcome = {Status::unauthorized, fmt::format("the bootstrap server refused us; {}", Secret::remedy)};
    } else if (status == 409) {
      outcome = {Status::mismatch, printable(reply.substr(0, max_reason_bytes))};
    } else if (roll.cards.size() == attendance.size) {
      outcome = {};
    } else {
      outcome.reason = fmt::format("these ranks did not come in time: {}", fmt::join(roll.missing, ", "));
      return;
    }
    ended = true;
    changed.notify_all();
  };
  const auto on_failure = [&](const std::string& trouble) {
    const std::lock_guard lock(mutex);
    if (!trouble.empty()) outcome.reason = trouble;
  };

  Loop loop;
  Line line(loop, server, secret.prove(token_label), [&]() -> std::optional<Call> {
    if (ended) return std::nullopt;
    return Call{"/groups", body, on_reply, on_failure};
  });
  loop.post([&] { line.wake(); });
  const bool in_time = wait_unless_interrupted(deadline, [&](Time until) {
    std::unique_lock lock(mutex);
    return changed.wait_until(lock, until, [&] { return ended; });
  });
  loop.finish([] { return true; });
  if (!in_time && Interruptible::interrupted()) outcome = interrupted_outcome();
  if (outcome.landed()) return roll.cards;
  throw Error(outcome.status,
              fmt::format("cannot form the group '{}': {}", printable(attendance.group), outcome.reason));
}

}  // namespace kvferry::bootstrap
