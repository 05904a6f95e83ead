#include "kit/system.hpp"

#include <fmt/core.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/signalfd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <system_error>
#include <vector>

#include "kit/report.hpp"

namespace kvferry::tools {

Error system_failure(std::string_view what, Status status) {
  const std::string cause = std::generic_category().message(errno);
  return {status, fmt::format("cannot {}: {}", what, cause)};
}

std::optional<int> first_readable(std::initializer_list<int> descriptors, std::chrono::milliseconds timeout) {
  std::vector<pollfd> watched;
  for (const int descriptor : descriptors) watched.push_back({descriptor, POLLIN, 0});
  if (poll(watched.data(), watched.size(), static_cast<int>(timeout.count())) < 0 && errno != EINTR) {
    throw system_failure("wait for an event");
  }
  const auto ready = std::ranges::find_if(watched, [](const pollfd& entry) { return entry.revents != 0; });
  return ready != watched.end() ? std::optional(ready->fd) : std::nullopt;
}

std::uint64_t random_id() {
  std::uint64_t id = 0;
  if (getentropy(&id, sizeof id) != 0) throw system_failure("draw a random number");
  return id;
}

Interrupts::Interrupts() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGINT);
  sigaddset(&signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  signals_ = Handle(signalfd(-1, &signals, SFD_CLOEXEC), "watch for signals");
}

std::optional<Error> Interrupts::await(int descriptor, const Deadline& deadline,
                                       std::string_view doing) const {
  Progress progress;
  const Clock::time_point start = Clock::now();
  while (!deadline.passed()) {
    const auto slice = std::min(deadline.remaining(), std::chrono::milliseconds(500));
    const std::optional<int> ready = first_readable({descriptor, signals_.get()}, slice);
    if (ready == descriptor) return std::nullopt;
    if (ready) return Error(Status::cancelled, fmt::format("interrupted by a signal while {}", doing));
    progress.show(fmt::format("{}: {:.0f} s", doing, seconds_since(start)));
  }
  return deadline.error(doing);
}

}  // namespace kvferry::tools
