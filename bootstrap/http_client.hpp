// The client's thread and its kept connections.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "support/address.hpp"

namespace kvferry::bootstrap {

/// A thread that runs tasks and Lines. Any thread may call it.
class Loop {
 public:
  /// Throws Error.
  Loop();
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop();

  void post(std::function<void()> task);
  void post_after(std::chrono::milliseconds pause, std::function<void()> task);
  /// Runs what has been posted, goes on until `done` holds or a second has passed, and ends the thread.
  void finish(std::function<bool()> done);

 private:
  friend class Line;
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// One POST.
struct Call {
  const char* path = "";
  std::string body{};
  /// Gets 200, 401 and 409. Any other status is a failure, as is an Error that this throws.
  std::function<void(unsigned status, const std::string& body)> on_reply{};
  /// The server may or may not have acted. `trouble` is empty if only a kept connection had gone stale.
  std::function<void(const std::string& trouble)> on_failure{};
};

/// A kept connection that makes one call at a time, and asks for the next whenever it is free. After a
/// failure it pauses first. Use it only on the loop's thread, or after that has ended.
class Line {
 public:
  using Next = std::function<std::optional<Call>()>;

  /// Any thread may construct it. An empty `token` is not sent.
  Line(Loop& loop, const Address& server, const std::string& token, Next next);
  Line(const Line&) = delete;
  Line& operator=(const Line&) = delete;
  ~Line();

  /// There may be a call to make.
  void wake();
  [[nodiscard]] bool idle() const;

  /// Cuts the pause short. The next failure is final.
  void last_try();
  [[nodiscard]] bool gave_up() const;

 private:
  class Impl;
  std::shared_ptr<Impl> impl_;
};

/// The trouble with a server that has been asked, and has neither answered nor failed.
std::string no_answer_yet(const Address& server);

}  // namespace kvferry::bootstrap
