// Further processes of this same program.
#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "kit/command.hpp"
#include "kit/deadline.hpp"
#include "kit/message.hpp"
#include "kit/system.hpp"

namespace kvferry::tools {

/// Lines and messages over a socket to another process. Its calls throw Error, naming that process.
class Channel {
 public:
  Channel(std::string name, Handle socket, const Deadline& deadline)
      : name_(std::move(name)), socket_(std::move(socket)), deadline_(deadline) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  void send(const Message& message);
  std::string read_line();
  Message receive() { return decode(read_line(), name_); }
  Message receive(std::string_view kind);
  /// Whether the other process has said something or has gone.
  [[nodiscard]] bool has_news() const;

 protected:
  /// Nothing once the other process has gone.
  std::optional<std::string> next_line();
  virtual Error gone();

  std::string name_;
  Handle socket_;

 private:
  Deadline deadline_;
  std::string unread_;
};

/// Runs `kvferry ARGUMENTS` with the channel as its stdin and stdout. It is killed when this is destroyed,
/// or when the thread that started it dies.
class Child final : public Channel {
 public:
  Child(std::string name, const Arguments& arguments, const Deadline& deadline);
  ~Child() override;

  /// Asks it to stop, with SIGTERM.
  void interrupt() const;
  /// Waits for its exit. Throws Error unless that is a success.
  void finish();

 private:
  Error gone() override;
  int reap();
  [[nodiscard]] Error exit_error(int status) const;

  pid_t pid_ = 0;
};

/// For a hidden subcommand: runs `work` with the channel to the parent, which gets any Error that it throws.
void work_for_parent(const Deadline& deadline, const std::function<void(Channel&)>& work);

}  // namespace kvferry::tools
