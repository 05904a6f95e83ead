// A connection while it is being set up: JSON messages, and the proof that both ends hold the secret.
// Asio is slow to compile, so only connector.cpp includes this.
#pragma once

#include <fmt/core.h>

#include <array>
#include <utility>  // Boost 1.74's awaitable.hpp needs it first.

#include <boost/asio/awaitable.hpp>
#include <boost/asio/generic/stream_protocol.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/use_awaitable.hpp>
#include <boost/asio/write.hpp>
#include <nlohmann/json.hpp>

#include "kvferry/outcome.hpp"
#include "support/descriptor.hpp"
#include "support/passing.hpp"
#include "support/secret.hpp"

namespace kvferry {

namespace asio = boost::asio;
using Json = nlohmann::json;
template <class T = void>
using Async = asio::awaitable<T>;

/// Changes only when old and new engines can no longer talk. Handshake fields may be added freely.
inline constexpr int wire_version = 1;

class Channel {
 public:
  using Protocol = asio::generic::stream_protocol;

  // The descriptor stays ours and not Asio's, so that it is closed on exec and in a forked child.
  Channel(asio::io_context& io, Descriptor descriptor, int family)
      : descriptor_(std::move(descriptor)), socket_(io, Protocol(family, 0), descriptor_.get()) {}
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  ~Channel() { release(); }

  Protocol::socket& socket() { return socket_; }

  /// Whatever is waiting on the channel fails.
  Descriptor release() {
    boost::system::error_code ignored;
    if (socket_.is_open()) socket_.release(ignored);
    return std::move(descriptor_);
  }

  Async<> send(Json message) {
    std::string text = message.dump(-1, ' ', false, Json::error_handler_t::replace);
    text.insert(0, fmt::format("{}{:05}", magic, text.size()));
    co_await asio::async_write(socket_, asio::buffer(text), asio::use_awaitable);
  }

  static Json refusal(const Outcome& cause) {
    return {{"refused", to_string(cause.status)}, {"reason", cause.reason}};
  }

  /// Throws the peer's refusal as an Error.
  Async<Json> receive() {
    std::string text(magic.size() + 5, '\0');
    co_await asio::async_read(socket_, asio::buffer(text), asio::use_awaitable);
    const std::string digits = text.substr(magic.size());
    if (!text.starts_with(magic) || digits.find_first_not_of("0123456789") != std::string::npos ||
        std::stoul(digits) > max_message_bytes) {
      throw Error(Status::mismatch, "the other end is not a kvferry engine, and both ends must be");
    }
    text.resize(std::stoul(digits));
    co_await asio::async_read(socket_, asio::buffer(text), asio::use_awaitable);
    Json message =
        Json::parse(text, [](int depth, Json::parse_event_t, Json&) { return depth <= max_depth; });
    if (message.contains("refused")) {
      throw Error(parse_status(message.at("refused").get<std::string>()),
                  message.at("reason").get<std::string>());
    }
    co_return message;
  }

  Async<Json> ask(Json request) {
    co_await send(std::move(request));
    co_return co_await receive();
  }

  void send_descriptor(const Descriptor& passed) {
    if (!send_parcel(descriptor_.get(), 0, passed.get())) throw_errno("pass shared memory to the peer");
  }

  Async<Descriptor> receive_descriptor() {
    while (true) {
      if (std::optional<Parcel> parcel = receive_parcel(descriptor_.get()))
        co_return std::move(parcel->descriptor);
      co_await socket_.async_wait(Protocol::socket::wait_read, asio::use_awaitable);
    }
  }

  /// The dialer proves first, so a stranger who dials learns nothing to guess the secret from.
  Async<> authenticate_as_dialer(const Secret& secret) {
    const std::string ours = random_token();
    Json greeting;
    try {
      greeting = co_await ask(greet(ours));
    } catch (const boost::system::system_error&) {  // Mooncake answers what it cannot read by hanging up.
      throw Error(Status::peer_lost,
                  "the other end hung up at our greeting: it is closing, or it is not a "
                  "kvferry engine, and both ends must be");
    }
    const std::string nonces = ours + ":" + nonce_of(greeting);
    const Json reply = co_await ask(proof(secret, "dialer:" + nonces));
    check_proof(secret, "acceptor:" + nonces, reply);
  }

  Async<> authenticate_as_acceptor(const Secret& secret) {
    const std::string ours = random_token();
    const Json greeting = co_await receive();
    const std::string nonces = nonce_of(greeting) + ":" + ours;
    const Json reply = co_await ask(greet(ours));
    check_proof(secret, "dialer:" + nonces, reply);
    co_await send(proof(secret, "acceptor:" + nonces));
  }

 private:
  static constexpr std::string_view magic = "KVFERRY";
  static constexpr std::size_t max_message_bytes = 16 << 10;
  static constexpr int max_depth = 8;

  static Json greet(const std::string& nonce) { return {{"wire", wire_version}, {"nonce", nonce}}; }
  static Json proof(const Secret& secret, const std::string& text) { return {{"proof", secret.prove(text)}}; }

  static std::string nonce_of(const Json& greeting) {
    if (const int theirs = greeting.at("wire"); theirs != wire_version) {
      throw Error(Status::mismatch,
                  fmt::format("wire version {} cannot talk to wire version {}", theirs, wire_version));
    }
    return greeting.at("nonce");
  }

  static void check_proof(const Secret& secret, const std::string& text, const Json& reply) {
    if (secret.verify(text, reply.at("proof").get<std::string>())) return;
    throw Error(Status::unauthorized,
                fmt::format("the two engines hold different secrets; {}", Secret::remedy));
  }

  Descriptor descriptor_;
  Protocol::socket socket_;
};

}  // namespace kvferry
