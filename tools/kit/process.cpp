#include "kit/process.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

namespace kvferry::tools {

// A reader that has gone is reported by the next receive(), which can still find its last words.
void Channel::send(const Message& message) {
  const std::string line = encode(message) + "\n";
  ::send(socket_.get(), line.data(), line.size(), MSG_NOSIGNAL);
}

std::optional<std::string> Channel::next_line() {
  while (unread_.find('\n') == std::string::npos) {
    while (!first_readable({socket_.get()}, deadline_.remaining())) deadline_.check("waiting for " + name_);
    std::array<char, 4096> block{};
    const ssize_t size = read(socket_.get(), block.data(), block.size());
    if (size <= 0) return std::nullopt;
    unread_.append(block.data(), static_cast<std::size_t>(size));
  }
  std::string line = unread_.substr(0, unread_.find('\n'));
  unread_.erase(0, line.size() + 1);
  return line;
}

std::string Channel::read_line() {
  if (auto line = next_line()) return *line;
  throw gone();
}

Message Channel::receive(std::string_view kind) {
  Message message = receive();
  message.expect(kind);
  return message;
}

bool Channel::has_news() const { return !unread_.empty() || first_readable({socket_.get()}, {}); }

Error Channel::gone() { return {Status::peer_lost, name_ + " has gone"}; }

Child::Child(std::string name, const Arguments& arguments, const Deadline& deadline)
    : Channel(std::move(name), {}, deadline.with_grace()) {
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  socket_ = Handle(ends[0], "make a socket pair");
  // Above the standard three, which may be closed, so that dup2() really makes copies.
  const Handle theirs(fcntl(Handle(ends[1], "make a socket pair").get(), F_DUPFD_CLOEXEC, 3),
                      "copy a socket");

  Arguments words = joined({"kvferry"}, arguments);
  std::vector<char*> argv;
  for (std::string& word : words) argv.push_back(word.data());
  argv.push_back(nullptr);

  const pid_t parent = getpid();
  pid_ = fork();
  if (pid_ < 0) throw system_failure("start " + name_);
  if (pid_ > 0) return;
  // The parent may have died before prctl() took effect.
  if (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == parent && dup2(theirs.get(), STDIN_FILENO) >= 0 &&
      dup2(theirs.get(), STDOUT_FILENO) >= 0) {
    execv("/proc/self/exe", argv.data());
  }
  _exit(127);
}

Child::~Child() {
  if (pid_ <= 0) return;
  kill(pid_, SIGKILL);
  reap();
}

void Child::interrupt() const {
  if (pid_ > 0) kill(pid_, SIGTERM);
}

void Child::finish() {
  while (next_line()) {
  }
  if (const int status = reap(); status != 0) throw exit_error(status);
}

Error Child::gone() { return exit_error(reap()); }

int Child::reap() {
  int status = 0;
  if (pid_ > 0) waitpid(std::exchange(pid_, 0), &status, 0);
  return status;
}

Error Child::exit_error(int status) const {
  if (WIFSIGNALED(status)) {
    return {Status::peer_lost, fmt::format("{} was killed by signal {}", name_, WTERMSIG(status))};
  }
  return {WEXITSTATUS(status) == 2 ? Status::invalid_argument : Status::failed,
          fmt::format("{} exited with status {}", name_, WEXITSTATUS(status))};
}

void work_for_parent(const Deadline& deadline, const std::function<void(Channel&)>& work) {
  Channel parent("the parent process", Handle(dup(STDIN_FILENO), "use stdin"), deadline.with_grace());
  try {
    work(parent);
  } catch (const Error& error) {
    parent.send(failure_message(error));
  }
}

}  // namespace kvferry::tools
