#include "bootstrap/http_client.hpp"

#include <fmt/core.h>
#include <pthread.h>

#include <algorithm>
#include <deque>
#include <mutex>
#include <thread>

#include "bootstrap/protocol.hpp"
#include "bootstrap/socket.hpp"
#include "support/log.hpp"
//
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

namespace kvferry::bootstrap {
namespace {

namespace http = boost::beast::http;
using namespace std::chrono_literals;
using Endpoints = std::deque<Tcp::endpoint>;

constexpr auto finish_time = 1s;
constexpr auto connect_time = 3s;
constexpr auto answer_time = hold_time + 3s;
constexpr auto keep_time = 20s;  // Less than the server keeps an idle connection.
constexpr auto shortest_pause = 5ms;
constexpr auto longest_pause = 250ms;
constexpr std::size_t read_bytes = 16384;
constexpr std::size_t max_reply_bytes = std::size_t{64} << 20;

/// Lets a thread that outlives the loop find that out.
struct Door {
  std::mutex mutex;
  asio::io_context* context = nullptr;
};

// On a thread of its own: Asio's one resolver thread would let a slow name hold up the others, and the
// destructor.
void resolve(const Address& server, std::shared_ptr<Door> door,
             std::function<void(ErrorCode, Endpoints)> done) {
  std::thread([server, door = std::move(door), done = std::move(done)] {
    ErrorCode failure;
    Endpoints endpoints;
    try {
      asio::io_context context;
      const auto found = Tcp::resolver(context).resolve(server.host, std::to_string(server.port));
      endpoints.assign(found.begin(), found.end());
    } catch (const boost::system::system_error& error) {
      failure = error.code();
    }
    const std::lock_guard lock(door->mutex);
    if (door->context != nullptr) asio::post(*door->context, [=] { done(failure, endpoints); });
  }).detach();
}

}  // namespace

class Loop::Impl {
 public:
  Impl() {
    door->context = &context;
    thread = std::thread([this] { run(); });
    pthread_setname_np(thread.native_handle(), "kvferry-meet");
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    context.stop();
    if (thread.joinable()) thread.join();
    const std::lock_guard lock(door->mutex);
    door->context = nullptr;
  }

  asio::io_context context{1};
  asio::steady_timer deadline{context};
  std::shared_ptr<Door> door = std::make_shared<Door>();
  std::function<bool()> done;
  std::thread thread;

 private:
  void run() {
    const auto work = asio::make_work_guard(context);
    while (!context.stopped() && !(done && done())) context.run_one();
  }
};

Loop::Loop() {
  try {
    impl_ = std::make_unique<Impl>();
  } catch (const std::runtime_error& error) {
    throw Error(Status::failed, fmt::format("cannot start the bootstrap client: {}", error.what()));
  }
}

Loop::~Loop() = default;

void Loop::post(std::function<void()> task) { asio::post(impl_->context, std::move(task)); }

void Loop::post_after(std::chrono::milliseconds pause, std::function<void()> task) {
  const auto timer = std::make_shared<asio::steady_timer>(impl_->context, pause);
  timer->async_wait([timer, task = std::move(task)](ErrorCode) { task(); });
}

void Loop::finish(std::function<bool()> done) {
  post([&] {
    impl_->done = std::move(done);
    impl_->deadline.expires_after(finish_time);
    impl_->deadline.async_wait([this](ErrorCode) { impl_->context.stop(); });
  });
  impl_->thread.join();
}

class Line::Impl : public std::enable_shared_from_this<Impl> {
 public:
  Impl(Loop::Impl& loop, const Address& server, const std::string& token, Next next)
      : door_(loop.door),
        server_(server),
        next_(std::move(next)),
        socket_(loop.context),
        timer_(loop.context) {
    request_.method(http::verb::post);
    request_.set(http::field::host, server.text());
    request_.set(http::field::content_type, "application/json");
    if (!token.empty()) request_.set(http::field::authorization, "Bearer " + token);
  }

  void wake() {
    if (state_ != State::idle) return;
    state_ = State::calling;
    call_ = next_();
    if (!call_) {
      state_ = State::idle;
      return;
    }
    cancel_timer();
    request_.target(call_->path);
    request_.body() = std::move(call_->body);
    request_.prepare_payload();
    reused_ = socket_.is_open();
    if (reused_) return write();
    find_endpoints();
  }

  void last_try() {
    last_try_ = true;
    if (state_ == State::pausing) resume();
  }

  void disconnect() {
    cancel_timer();
    socket_.reset();
    buffer_ = {};
  }

  void close() {
    state_ = State::gave_up;
    ++timer_number_;
    socket_.reset();
  }

  [[nodiscard]] bool idle() const { return state_ == State::idle; }
  [[nodiscard]] bool gave_up() const { return state_ == State::gave_up; }

 private:
  enum class State : std::uint8_t { idle, calling, pausing, gave_up };
  using Then = void (Impl::*)(ErrorCode);

  // One handler type for every step, so that Beast's templates are compiled once.
  struct Step {
    std::shared_ptr<Impl> self;
    Then next;

    void operator()(ErrorCode error, std::size_t /*bytes*/ = 0) const {
      if (self->state_ != State::calling) return;
      self->cancel_timer();
      (*self.*next)(std::exchange(self->timed_out_, false) ? asio::error::timed_out : error);
    }
  };

  Step then(Then next) { return {shared_from_this(), next}; }

  // Cancelling does not stop a timer that has already fired, so each has a number.
  void cancel_timer() {
    ++timer_number_;
    timer_.cancel();
  }

  void after(Clock::duration time, void (Impl::*action)()) {
    timer_.expires_after(time);
    timer_.async_wait([self = shared_from_this(), number = ++timer_number_, action](ErrorCode) {
      if (number == self->timer_number_) (*self.*action)();
    });
  }

  // The operation under way then ends, and reports the timeout.
  void time_out() {
    timed_out_ = true;
    socket_.reset();
  }

  void find_endpoints() {
    ErrorCode is_a_name;
    const auto address = asio::ip::make_address(server_.host, is_a_name);
    if (!is_a_name) {
      endpoints_ = {{address, server_.port}};
      return connect({});
    }
    try {
      resolve(server_, door_, [weak = weak_from_this()](ErrorCode error, Endpoints endpoints) {
        const auto self = weak.lock();
        if (!self || self->state_ != State::calling) return;
        self->endpoints_ = std::move(endpoints);
        self->connect(error);
      });
    } catch (const std::system_error& error) {
      fail_later(error.what());
    }
  }

  void connect(ErrorCode last_error) {
    while (!endpoints_.empty()) {
      const Tcp::endpoint endpoint = endpoints_.front();
      endpoints_.pop_front();
      try {
        socket_.create(endpoint.protocol());
        socket_.async_connect(endpoint, then(&Impl::on_connected));
        return after(connect_time, &Impl::time_out);
      } catch (const std::runtime_error& error) {
        if (endpoints_.empty()) return fail_later(error.what());
      }
    }
    fail(last_error.message());
  }

  void on_connected(ErrorCode error) {
    if (error) return connect(error);
    write();
  }

  void write() {
    after(answer_time, &Impl::time_out);
    http::async_write(socket_, request_, then(&Impl::on_written));
  }

  void on_written(ErrorCode error) {
    if (error) return on_read(error);
    after(answer_time, &Impl::time_out);
    buffer_.reserve(read_bytes);  // Beast reads no more at a time than fits.
    parser_.emplace().body_limit(max_reply_bytes);
    http::async_read(socket_, buffer_, *parser_, then(&Impl::on_read));
  }

  void on_read(ErrorCode error) {
    if (error == asio::error::timed_out) return fail("it does not answer");
    if (error) return fail(reused_ ? "" : error.message());
    const auto reply = parser_->release();
    if (!reply.keep_alive()) socket_.reset();
    const unsigned status = reply.result_int();
    if (status != 200 && status != 401 && status != 409) {
      return fail(fmt::format("it answers {}: {}", status, reply.body().substr(0, max_name_bytes)));
    }
    try {
      call_->on_reply(status, reply.body());
    } catch (const Error& refusal) {
      return fail(refusal.what());
    }
    pause_ = 0ms;
    resume();
  }

  // So that wake() never calls back into its caller.
  void fail_later(std::string cause) {
    cause_ = std::move(cause);
    after(0ms, &Impl::on_failed);
  }

  void on_failed() { fail(cause_); }

  void fail(const std::string& cause) {
    disconnect();
    if (cause.empty()) {
      call_->on_failure("");
      return resume();
    }
    const auto trouble =
        fmt::format("cannot use the bootstrap server at {}: {}", server_.text(), printable(cause));
    if (pause_ == 0ms) log::info("{}", trouble);
    call_->on_failure(trouble);
    state_ = last_try_ ? State::gave_up : State::pausing;
    pause_ = std::clamp(2 * pause_, shortest_pause, longest_pause);
    if (!last_try_) after(pause_, &Impl::resume);
  }

  void resume() {
    state_ = State::idle;
    after(keep_time, &Impl::disconnect);
    wake();
  }

  std::shared_ptr<Door> door_;
  Address server_;
  Next next_;
  Socket socket_;
  asio::steady_timer timer_;
  Endpoints endpoints_;
  std::optional<Call> call_;
  http::request<http::string_body> request_;
  boost::beast::flat_buffer buffer_;
  std::optional<http::response_parser<http::string_body>> parser_;
  State state_ = State::idle;
  std::uint64_t timer_number_ = 0;
  std::chrono::milliseconds pause_{};
  std::string cause_;
  bool reused_ = false;
  bool timed_out_ = false;
  bool last_try_ = false;
};

Line::Line(Loop& loop, const Address& server, const std::string& token, Next next)
    : impl_(std::make_shared<Impl>(*loop.impl_, server, token, std::move(next))) {}

Line::~Line() { impl_->close(); }

void Line::wake() { impl_->wake(); }
bool Line::idle() const { return impl_->idle(); }
void Line::last_try() { impl_->last_try(); }
bool Line::gave_up() const { return impl_->gave_up(); }

std::string no_answer_yet(const Address& server) {
  return fmt::format("the bootstrap server at {} has not answered", server.text());
}

}  // namespace kvferry::bootstrap
