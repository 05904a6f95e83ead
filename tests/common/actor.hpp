// State that lives either in this process or in a child, and is used the same way in both.
#pragma once

#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <csignal>
#include <memory>

#include "kvferry/detail/wire.hpp"

namespace kvferry::test {

enum class Where : std::uint8_t { this_process, own_process };

/// The child is forked, so make every actor before anything starts a thread.
template <class State>
class Actor {
 public:
  explicit Actor(Where where) {
    if (where == Where::this_process) return;
    std::array<int, 2> ends{};
    socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
    child_ = fork();
    socket_ = ends[child_ == 0 ? 0 : 1];
    close(ends[child_ == 0 ? 1 : 0]);
    if (child_ == 0) serve();
  }
  Actor(const Actor&) = delete;
  Actor& operator=(const Actor&) = delete;
  ~Actor() { kill(); }

  /// Runs `function(state, arguments...)` there. It may capture only plain values, and may throw Error.
  template <class Function, class... Arguments>
  auto call(Function function, const Arguments&... arguments) {
    using Result = std::invoke_result_t<Function, State&, Arguments&...>;
    if (child_ < 0) return function(*state_, arguments...);
    using Raw = std::array<std::byte, sizeof function>;
    const Handler handler = [](State& state, wire::Reader& in, wire::Bytes& out) {
      Raw raw{};
      std::tuple<Arguments...> values;
      std::apply([&](auto&... value) { in(raw, value...); }, values);
      const auto run = [&](auto&... value) { return std::bit_cast<Function>(raw)(state, value...); };
      if constexpr (std::is_void_v<Result>) {
        std::apply(run, values);
      } else {
        wire::Writer{out}(std::apply(run, values));
      }
    };
    Raw raw{};
    std::memcpy(raw.data(), &function, sizeof function);
    put(wire::encode(handler, raw,
                     arguments...));  // The child is a fork, so code has the same address there.
    const auto [outcome, result] = wire::decode<Reply>(take());
    if (!outcome.landed()) throw Error(outcome);
    if constexpr (!std::is_void_v<Result>) return wire::decode<Result>(result);
  }

  /// Returns once every thread of the child has stopped.
  void pause() const {
    ::kill(child_, SIGSTOP);
    waitpid(child_, nullptr, WUNTRACED);
  }
  void resume() const { ::kill(child_, SIGCONT); }
  void kill() {
    if (child_ <= 0) return;
    ::kill(child_, SIGKILL);
    waitpid(std::exchange(child_, 0), nullptr, 0);
    close(std::exchange(socket_, -1));
  }

 private:
  using Handler = void (*)(State&, wire::Reader&, wire::Bytes&);

  struct Reply {
    Outcome outcome;
    wire::Bytes result;
    static auto members(auto& self) { return std::tie(self.outcome, self.result); }
  };

  // ThreadSanitizer cannot see that a call comes before or after a transfer when that order runs through
  // another process. Registering takes the lock that each transfer starts and ends with.
  void order_with_engine() {
#ifdef __SANITIZE_THREAD__
    if constexpr (requires { state_->engine->register_memory(this, 1); }) {
      if (state_->engine) std::ignore = state_->engine->register_memory(this, 1);
    }
#endif
  }

  // NOLINTNEXTLINE(bugprone-exception-escape): the child must end there, and never go on with the tests.
  [[noreturn]] void serve() noexcept {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    for (const int signal : {SIGABRT, SIGTERM}) std::signal(signal, SIG_DFL);  // Not Catch2's report.
    while (true) {
      const wire::Bytes request = take();
      wire::Reader in(request);
      Handler handler = nullptr;
      in(handler);
      Reply reply;
      try {
        order_with_engine();
        handler(*state_, in, reply.result);
        order_with_engine();
      } catch (const Error& error) {
        reply.outcome = error.outcome();
      }
      put(wire::encode(reply));
    }
  }

  void put(const wire::Bytes& message) const {
    const wire::Bytes framed = wire::encode(message);
    for (std::size_t sent = 0; sent < framed.size();) {
      const ssize_t size = send(socket_, &framed[sent], framed.size() - sent, MSG_NOSIGNAL);
      if (size <= 0) throw std::runtime_error("the other process has died");
      sent += static_cast<std::size_t>(size);
    }
  }

  [[nodiscard]] wire::Bytes take() const {
    return read(wire::decode<std::uint32_t>(read(sizeof(std::uint32_t))));
  }

  [[nodiscard]] wire::Bytes read(std::size_t count) const {
    wire::Bytes bytes(count);
    for (std::size_t got = 0; got < count;) {
      const ssize_t size = recv(socket_, &bytes[got], count - got, 0);
      if (size <= 0) throw std::runtime_error("the other process has died");
      got += static_cast<std::size_t>(size);
    }
    return bytes;
  }

  std::unique_ptr<State> state_ = std::make_unique<State>();
  pid_t child_ = -1;
  int socket_ = -1;
};

}  // namespace kvferry::test
