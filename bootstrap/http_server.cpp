#include "bootstrap/http_server.hpp"

#include <fmt/format.h>
#include <pthread.h>

#include <charconv>
#include <optional>
#include <thread>
#include <unordered_set>

#include "bootstrap/socket.hpp"
#include "kvferry/outcome.hpp"
#include "support/log.hpp"
//
#include <boost/algorithm/string/split.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>

namespace kvferry::bootstrap {
namespace {

namespace http = boost::beast::http;
using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

constexpr auto tick_period = 250ms;
constexpr std::size_t read_bytes = 16384;

std::string percent_decoded(std::string_view text) {
  std::string decoded;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char* const digits = text.data() + i + 1;
    unsigned char byte = 0;
    if (text[i] == '%' && i + 2 < text.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      decoded += static_cast<char>(byte);
      i += 2;
    } else {
      decoded += text[i] == '+' ? ' ' : text[i];
    }
  }
  return decoded;
}

std::map<std::string, std::string> parse_query(const std::string& text) {
  std::vector<std::string> pairs;
  boost::split(pairs, text, [](char c) { return c == '&'; });
  std::map<std::string, std::string> query;
  for (const std::string_view pair : pairs) {
    const std::size_t equals = pair.find('=');
    if (equals == std::string_view::npos) continue;
    query.emplace(percent_decoded(pair.substr(0, equals)), percent_decoded(pair.substr(equals + 1)));
  }
  return query;
}

unsigned http_status(Status status) {
  if (status == Status::too_large) return 413;
  return status == Status::unavailable ? 503 : 400;
}

// For a few bytes on a socket whose buffer is empty.
void send_now(int socket, std::string_view text) {
  ::send(socket, text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

class Connection;

struct Site {
  Handlers handlers;
  HttpLimits limits;
  std::unordered_set<std::shared_ptr<Connection>> connections{};
};

class Connection final : public Exchange, public std::enable_shared_from_this<Connection> {
 public:
  Connection(asio::io_context& context, Site& site) : site_(site), socket_(context) {}

  void start(const Tcp& protocol, Descriptor descriptor) {
    socket_.adopt(protocol, std::move(descriptor));
    ErrorCode gone;  // The first read fails too.
    client_ = socket_.remote_endpoint(gone).address().to_string();
    read_header(site_.limits.slow);
  }

  [[nodiscard]] bool overdue(Clock::time_point now) const { return deadline_ <= now; }

  void close() {
    socket_.reset();
    site_.connections.erase(shared_from_this());
    if (const auto action = std::exchange(on_hang_up_, nullptr)) action();
  }

  void on_hang_up(std::function<void()> action) override { on_hang_up_ = std::move(action); }

  void respond(Response response) override {
    if (!std::exchange(awaiting_response_, false) || !socket_.is_open()) return;
    socket_.cancel();  // Stops watching for a hang-up.
    if (!keep_alive_) on_hang_up_ = nullptr;
    auto& message = response_.emplace();
    message.result(response.status);
    message.set(http::field::content_type, response.content_type);
    message.set("X-Content-Type-Options", "nosniff");
    for (const auto& [name, value] : response.headers) message.set(name, value);
    message.keep_alive(keep_alive_);
    message.content_length(response.body.size());
    if (!head_) message.body() = std::move(response.body);
    deadline_ = Clock::now() + site_.limits.slow;
    http::async_write(socket_, message, then(&Connection::on_written));
  }

 private:
  // One handler type for every step, so that Beast's templates are compiled once.
  struct Step {
    std::shared_ptr<Connection> self;
    void (Connection::*next)(ErrorCode);

    void operator()(ErrorCode error, std::size_t /*bytes*/) const {
      if (error != asio::error::operation_aborted && self->socket_.is_open()) (*self.*next)(error);
    }
  };

  Step then(void (Connection::*next)(ErrorCode)) { return {shared_from_this(), next}; }

  void read_header(Clock::duration patience) {
    deadline_ = Clock::now() + patience;
    parser_.emplace();
    parser_->header_limit(site_.limits.header_bytes);
    parser_->body_limit(site_.limits.body_bytes);
    http::async_read_header(socket_, buffer_, *parser_, then(&Connection::on_header));
  }

  void on_header(ErrorCode error) {
    if (error || parser_->is_done()) return on_request(error);
    if (boost::beast::iequals(parser_->get()[http::field::expect], "100-continue")) {
      send_now(socket_.native_handle(), "HTTP/1.1 100 Continue\r\n\r\n");
    }
    deadline_ = Clock::now() + site_.limits.slow;
    buffer_.reserve(read_bytes);  // Beast reads no more at a time than fits.
    http::async_read(socket_, buffer_, *parser_, then(&Connection::on_request));
  }

  void on_request(ErrorCode error) {
    awaiting_response_ = true;
    if (error) return refuse(error);
    auto message = parser_->release();
    parser_.reset();
    buffer_.shrink_to_fit();  // Most connections are long-polls, which should stay small.
    keep_alive_ = message.keep_alive() && message.version() == 11;
    head_ = message.method() == http::verb::head;
    deadline_ = Clock::time_point::max();
    try {
      dispatch(message);
    } catch (const Error& failure) {
      respond({http_status(failure.status()), printable(failure.what())});
    } catch (const std::exception& failure) {
      respond({500, printable(failure.what())});
    }
    if (!awaiting_response_) return;
    socket_.async_receive(asio::buffer(&peeked_, 1), Tcp::socket::message_peek, then(&Connection::on_peeked));
  }

  void refuse(ErrorCode error) {
    keep_alive_ = head_ = false;
    if (error == http::error::body_limit) {
      respond({413, fmt::format("the body is longer than {} bytes", site_.limits.body_bytes)});
    } else if (error == http::error::header_limit || error == http::error::buffer_overflow) {
      respond({431, fmt::format("the header is longer than {} bytes", site_.limits.header_bytes)});
    } else if (error.category() == make_error_code(http::error::bad_method).category() &&
               error != http::error::end_of_stream && error != http::error::partial_message) {
      respond({400, "this is not an HTTP request: " + error.message()});
    } else {
      close();
    }
  }

  void dispatch(http::request<http::string_body>& message) {
    const std::string target(message.target());
    const std::size_t mark = target.find('?');
    const auto methods = site_.handlers.find(target.substr(0, mark));
    if (methods == site_.handlers.end()) return respond({404, "there is no such path"});
    const auto handler = methods->second.find(std::string(message.method_string()));
    if (handler == methods->second.end()) {
      std::string allowed;
      for (const auto& [method, unused] : methods->second) allowed += (allowed.empty() ? "" : ", ") + method;
      return respond({.status = 405, .body = "this path takes " + allowed, .headers = {{"Allow", allowed}}});
    }
    Request request{{},
                    std::string(message[http::field::authorization]),
                    std::move(message.body()),
                    client_,
                    Clock::now()};
    if (mark != std::string::npos) request.query = parse_query(target.substr(mark + 1));
    handler->second(request, shared_from_this());
  }

  void on_peeked(ErrorCode error) {
    if (error) close();
  }

  void on_written(ErrorCode error) {
    response_.reset();
    if (error) return close();
    if (keep_alive_) return read_header(site_.limits.idle);
    // Closing with unread input would reset the connection, and the client might lose the response.
    ::shutdown(socket_.native_handle(), SHUT_WR);
    buffer_.clear();
    drain(error);
  }

  void drain(ErrorCode error) {
    if (error) return close();
    socket_.async_receive(buffer_.prepare(read_bytes), 0, then(&Connection::drain));
  }

  Site& site_;
  Socket socket_;
  std::string client_;
  Clock::time_point deadline_;
  boost::beast::flat_buffer buffer_{4 * read_bytes};
  std::optional<http::request_parser<http::string_body>> parser_;
  std::optional<http::response<http::string_body>> response_;
  std::function<void()> on_hang_up_;
  bool awaiting_response_ = false;
  bool keep_alive_ = false;
  bool head_ = false;
  char peeked_ = 0;
};

}  // namespace

class HttpServer::Impl {
 public:
  Impl(const Address& address, Handlers handlers, Tick on_tick, const HttpLimits& limits)
      : site_{std::move(handlers), limits}, on_tick_(std::move(on_tick)) {
    listen(address);
    tick();
    thread_ = std::thread([this] { context_.run(); });
    pthread_setname_np(thread_.native_handle(), "kvferry-http");
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;

  ~Impl() {
    context_.stop();
    thread_.join();
  }

  [[nodiscard]] const Address& bound() const { return bound_; }

 private:
  void listen(const Address& address) {
    const auto endpoints = Tcp::resolver(context_).resolve(address.host, std::to_string(address.port));
    // A name such as localhost may list ::1 first, where many clients do not look.
    const auto ipv4 = std::find_if(endpoints.begin(), endpoints.end(),
                                   [](const auto& entry) { return entry.endpoint().address().is_v4(); });
    const Tcp::endpoint endpoint = ipv4 != endpoints.end() ? *ipv4 : *endpoints.begin();
    protocol_ = endpoint.protocol();
    acceptor_.create(protocol_);
    acceptor_.set_option(Tcp::acceptor::reuse_address(true));
    acceptor_.bind(endpoint);
    acceptor_.listen();
    acceptor_.non_blocking(true);
    bound_ = {endpoint.address().to_string(), acceptor_.local_endpoint().port()};
  }

  // After an error, such as the descriptor limit, the next tick tries again.
  void accept() {
    accepting_ = true;
    try {
      while (accept_one()) complained_ = false;
      acceptor_.async_wait(Tcp::acceptor::wait_read, [this](ErrorCode) { accept(); });
    } catch (const std::runtime_error& error) {
      accepting_ = false;
      if (!std::exchange(complained_, true)) log::warning("bootstrap server: {}", error.what());
    }
  }

  bool accept_one() {
    const int number = accept4(acceptor_.native_handle(), nullptr, nullptr, SOCK_CLOEXEC);
    if (number < 0 && (errno == EAGAIN || errno == ECONNABORTED || errno == EINTR)) return false;
    Descriptor descriptor(number, "accept a connection");
    if (site_.connections.size() >= site_.limits.connections) {
      const auto why = fmt::format("the server already has {} connections", site_.limits.connections);
      send_now(number, fmt::format("HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\n"
                                   "Content-Length: {}\r\n\r\n{}",
                                   why.size(), why));
      return true;
    }
    const auto connection = std::make_shared<Connection>(context_, site_);
    connection->start(protocol_, std::move(descriptor));
    site_.connections.insert(connection);
    return true;
  }

  void tick() {
    const auto now = Clock::now();
    std::vector<std::shared_ptr<Connection>> overdue;
    std::ranges::copy_if(site_.connections, std::back_inserter(overdue),
                         [&](const auto& connection) { return connection->overdue(now); });
    for (const auto& connection : overdue) connection->close();
    on_tick_(now);
    if (!accepting_) accept();
    timer_.expires_after(tick_period);
    timer_.async_wait([this](ErrorCode) { tick(); });
  }

  asio::io_context context_{1};
  Site site_;
  Tick on_tick_;
  Borrowed<asio::basic_socket_acceptor<Tcp, Executor>> acceptor_{context_};
  asio::steady_timer timer_{context_};
  Tcp protocol_ = Tcp::v4();
  Address bound_;
  bool accepting_ = false;
  bool complained_ = false;
  std::thread thread_;
};

HttpServer::HttpServer(const Address& listen, Handlers handlers, Tick on_tick, const HttpLimits& limits) {
  try {
    impl_ = std::make_unique<Impl>(listen, std::move(handlers), std::move(on_tick), limits);
  } catch (const boost::system::system_error& error) {
    throw Error(Status::failed,
                fmt::format("cannot listen on {}: {}", listen.text(), error.code().message()));
  }
}

HttpServer::~HttpServer() = default;

const Address& HttpServer::bound() const { return impl_->bound(); }

}  // namespace kvferry::bootstrap
