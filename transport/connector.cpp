// The dialer leads. Every connection authenticates and then says which step it is for:
//
//   hello  the first connection: who we are, and which transports each side allows
//   verbs  on the first: try one pair of ports
//   join   a further connection, for a second TCP lane or for a shared-memory ring
//   open   on the first: the transport chosen. The acceptor's reply makes it a link.
#include "transport/connector.hpp"

#include <pthread.h>

#include "transport/channel.hpp"

#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/local/stream_protocol.hpp>
#include <boost/asio/steady_timer.hpp>
#include <future>
#include <list>
#include <thread>

#include "support/log.hpp"
#include "transport/listener.hpp"
#include "transport/port_pairs.hpp"
#include "transport/tcp/socket_pipe.hpp"

namespace kvferry {
namespace {

using namespace std::chrono_literals;
using Endpoint = Channel::Protocol::endpoint;

// More connections than this that have not finished their handshake push out the oldest.
constexpr std::size_t max_handshakes = 512;

std::string local_name(const std::string& incarnation) { return '\0' + ("kvferry-" + incarnation); }

std::size_t ring_bytes(bool bulk) { return bulk ? shm::bulk_ring_bytes : shm::message_ring_bytes; }

Outcome current_failure() {
  try {
    throw;
  } catch (const Error& error) {
    return {error.status() == Status::landed ? Status::failed : error.status(), error.what()};
  } catch (const boost::system::system_error& error) {
    const bool closed = error.code() == asio::error::eof;
    return {Status::peer_lost, closed ? "the other end closed the connection" : error.code().message()};
  } catch (const std::exception& error) {
    return {Status::mismatch, fmt::format("the handshake is malformed: {}", error.what())};
  }
}

/// One handshake's connections and what it has made of them so far, under one deadline.
struct Handshake {
  explicit Handshake(asio::io_context& io) : deadline(io) {}

  void expire() {
    expired = true;
    for (Channel& channel : channels) channel.release();
  }
  void check_time() const {
    if (expired) throw Error(Status::peer_lost, "out of time");
  }

  asio::steady_timer deadline;
  bool expired = false;
  std::list<Channel> channels;
  Connection connection;
  std::string key;  // Joins further connections to the first.
};

}  // namespace

class Connector::Impl {
 public:
  explicit Impl(Context context) : context_(std::move(context)) {
    Listener tcp = listen_on_tcp(context_.config);
    address_ = advertised_address(tcp.bound, context_.config.advertise);
    asio::co_spawn(io_, accept_on(std::move(tcp)), asio::detached);
    if (allows(Transport::shm)) {
      asio::co_spawn(io_, accept_on(listen_on_this_host(local_name(incarnation_))), asio::detached);
    }
    thread_ = std::thread([this] { io_.run(); });
    pthread_setname_np(thread_.native_handle(), "kvferry-connect");
  }
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl() {
    io_.stop();
    thread_.join();
  }

  [[nodiscard]] const Address& address() const { return address_; }

  void dial(Address address, std::shared_ptr<Link> link) {
    asio::post(io_, [this, address = std::move(address), link = std::move(link)] {
      asio::co_spawn(io_, dial_for(address, link), asio::detached);
    });
  }

 private:
  [[nodiscard]] bool allows(Transport transport) const {
    const Transport wanted = context_.config.transport;
    if (wanted == Transport::cuda) return transport == Transport::shm || transport == Transport::tcp;
    return (wanted == Transport::automatic || wanted == transport) &&
           (transport != Transport::verbs || context_.fabric != nullptr);
  }

  [[nodiscard]] Json introduction() const {
    Json transports = Json::array();
    for (const Transport transport : {Transport::shm, Transport::verbs, Transport::tcp}) {
      if (allows(transport)) transports.push_back(to_string(transport));
    }
    Json hello = {{"incarnation", incarnation_},
                  {"address", address_.text()},
                  {"transports", transports},
                  {"asked", to_string(context_.config.transport)},
                  {"ports", context_.fabric != nullptr ? context_.fabric->port_count() : 0}};
    if (const auto port = context_.fabric != nullptr ? context_.fabric->nearest_port() : std::nullopt)
      hello["nearest_port"] = *port;
    return hello;
  }

  std::shared_ptr<Handshake> start_handshake() {
    auto handshake = std::make_shared<Handshake>(io_);
    handshake->deadline.expires_at(deadline_after(context_.config.deadlines.connect));
    handshake->deadline.async_wait([weak = std::weak_ptr(handshake)](boost::system::error_code) {
      if (const auto alive = weak.lock()) alive->expire();
    });
    return handshake;
  }

  Async<> pause(std::chrono::microseconds length) {
    asio::steady_timer timer(io_, length);
    co_await timer.async_wait(asio::use_awaitable);
  }

  // Dialing.

  Async<> dial_for(Address address, std::shared_ptr<Link> link) {
    const auto handshake = start_handshake();
    try {
      co_await negotiate(*handshake, address);
      link->open(std::move(handshake->connection));
    } catch (const std::exception&) {
      Outcome cause = current_failure();
      if (handshake->expired) {
        cause = {Status::peer_lost,
                 fmt::format("no answer within {} ms", context_.config.deadlines.connect.count())};
      }
      link->close({cause.status, "cannot connect: " + cause.reason});
    }
  }

  Async<Channel*> connect(Handshake& handshake, Endpoint endpoint) {
    handshake.check_time();
    const int family = endpoint.protocol().family();
    Channel& channel = handshake.channels.emplace_back(io_, make_socket(family), family);
    co_await channel.socket().async_connect(endpoint, asio::use_awaitable);
    co_await channel.authenticate_as_dialer(context_.secret);
    co_return &channel;
  }

  Async<Channel*> connect_by_name(Handshake& handshake, Address address) {
    // Asio's own background lookup has one thread, on which a slow name would hold up every other peer.
    std::packaged_task lookup([address] {
      asio::io_context unused;
      return asio::ip::tcp::resolver(unused).resolve(address.host, std::to_string(address.port));
    });
    auto result = lookup.get_future();
    std::thread(std::move(lookup)).detach();
    for (auto interval = 50us; result.wait_for(0s) != std::future_status::ready; interval += interval / 4) {
      co_await pause(interval);
      handshake.check_time();
    }
    const auto found = result.get();
    for (auto entry = found.begin();;) {
      const Endpoint endpoint = entry->endpoint();
      try {
        co_return co_await connect(handshake, endpoint);
      } catch (const boost::system::system_error&) {
        if (++entry == found.end()) throw;
      }
    }
  }

  Async<> negotiate(Handshake& handshake, Address address) {
    Channel& first = *co_await connect_by_name(handshake, address);
    Json hello = introduction();
    hello["step"] = "hello";
    hello["dialed"] = address.text();
    const Json peer = co_await first.ask(std::move(hello));
    handshake.key = peer.at("key");

    std::string tried;
    Connection& connection = handshake.connection;
    for (const Transport transport : {Transport::shm, Transport::verbs, Transport::tcp}) {
      const std::string why_not = co_await try_transport(handshake, first, transport, peer);
      if (why_not.empty()) {
        connection.transport = transport;
        break;
      }
      connection = Connection();
      tried += fmt::format("{}{}: {}", tried.empty() ? "" : "; ", to_string(transport), why_not);
    }
    if (connection.transport == Transport::automatic) {
      throw Error(Status::unavailable, fmt::format("no transport works ({})", tried));
    }
    if (connection.transport == Transport::tcp && context_.config.transport == Transport::automatic &&
        peer.at("transports").size() > 1 && !std::exchange(warned_of_tcp_, true)) {
      log::warning("using tcp for {} ({})", address.text(), tried);
    }
    connection.gpu_policy = gpu_policy_for(context_.config.transport, peer.value("asked", ""));
    Json open = step("open");
    open["transport"] = to_string(connection.transport);
    co_await first.ask(std::move(open));
    if (!connection.messages) connection.messages = tcp::make_pipe(first.release());
  }

  static Json step(std::string_view name) { return {{"step", name}}; }

  // Gives the reason if it does not work.
  Async<std::string> try_transport(Handshake& handshake, Channel& first, Transport transport,
                                   const Json& peer) {
    if (!allows(transport)) {
      const Transport wanted = context_.config.transport;
      if (wanted == Transport::automatic) co_return context_.why_no_fabric;
      co_return fmt::format("this side asked for {}", to_string(wanted));
    }
    const Json& offered = peer.at("transports");
    if (std::find(offered.begin(), offered.end(), to_string(transport)) == offered.end()) {
      co_return "the peer does not offer it";
    }
    try {
      if (transport == Transport::verbs) {
        co_await try_ports(handshake, first, peer);
      } else if (transport == Transport::tcp) {
        co_await join(handshake, first.socket().remote_endpoint(), true);
      } else {
        const Endpoint local = asio::local::stream_protocol::endpoint(local_name(peer.at("incarnation")));
        co_await join(handshake, local, false);
        co_await join(handshake, local, true);
      }
      co_return "";
    } catch (const Error& error) {
      if (error.status() == Status::peer_lost && transport != Transport::verbs) throw;
      co_return error.what();
    } catch (const boost::system::system_error& error) {
      if (transport != Transport::shm || error.code() != asio::error::connection_refused) throw;
      co_return "the peer is on another host, or in another network namespace";
    }
  }

  Async<> join(Handshake& handshake, Endpoint endpoint, bool bulk) {
    Channel& channel = *co_await connect(handshake, endpoint);
    Json request = step("join");
    request["key"] = handshake.key;
    request["bulk"] = bulk;
    co_await channel.send(std::move(request));
    Descriptor file;
    if (endpoint.protocol().family() == AF_UNIX) {
      file = shm::make_ring_file(ring_bytes(bulk));
      channel.send_descriptor(file);
    }
    co_await channel.receive();
    (bulk ? handshake.connection.bulk : handshake.connection.messages) =
        file ? shm::make_pipe(channel.release(), file, ring_bytes(bulk), shm::End::dialer,
                              context_.ring_budget)
             : tcp::make_pipe(channel.release());
  }

  Async<> try_ports(Handshake& handshake, Channel& first, const Json& peer) {
    PortChoice theirs{peer.at("ports").get<std::size_t>()};
    if (peer.contains("nearest_port")) theirs.nearest = peer.at("nearest_port").get<std::size_t>();
    const auto pairs = port_pairs({context_.fabric->port_count(), context_.fabric->nearest_port()}, theirs);
    std::string tried;
    for (const PortPair& pair : pairs) {
      try {
        co_await try_port_pair(handshake, first, pair.ours, pair.theirs);
        co_return;
      } catch (const Error& error) {
        handshake.check_time();
        tried += fmt::format("{}{} to the peer's port {}: {}", tried.empty() ? "" : ", ",
                             context_.fabric->port_name(pair.ours), pair.theirs, error.what());
      }
    }
    throw Error(Status::unavailable, "no pair of ports works: " + tried);
  }

  Async<> try_port_pair(Handshake& handshake, Channel& first, std::size_t port, std::size_t peer_port) {
    const std::shared_ptr<DirectLane> lane = context_.fabric->make_lane(port);
    Json request = step("verbs");
    request["port"] = peer_port;
    request["from_port"] = port;
    request["address"] = lane->address();
    const Json reply = co_await first.ask(std::move(request));
    lane->connect(reply.at("address").get<std::string>());
    while (!lane->probe()) {
      co_await pause(200us);
      handshake.check_time();
    }
    adopt(handshake.connection, lane, peer_port);
  }

  void adopt(Connection& connection, const std::shared_ptr<DirectLane>& lane, std::size_t peer_port) const {
    connection.direct = lane;
    connection.peer_port = peer_port;
    connection.staging = lane->staging(context_.ring_budget);
    connection.pack_threshold = static_cast<std::uint64_t>(context_.config.verbs.pack_threshold);
  }

  // Accepting.

  Async<> accept_on(Listener listener) {
    Channel waiting(io_, std::move(listener.socket), listener.family);
    while (true) {
      co_await waiting.socket().async_wait(Channel::Protocol::socket::wait_read, asio::use_awaitable);
      const int socket =
          accept4(waiting.socket().native_handle(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
      if (socket >= 0) {
        asio::co_spawn(io_, serve(Descriptor(socket, "accept"), listener.family), asio::detached);
      } else if (errno != EAGAIN && errno != ECONNABORTED) {
        log::warning("cannot accept a connection: {}", errno_text());
        co_await pause(250ms);
      }
    }
  }

  Async<> serve(Descriptor socket, int family) {
    const auto handshake = start_handshake();
    Channel& channel = handshake->channels.emplace_back(io_, std::move(socket), family);
    std::erase_if(incoming_, [](const auto& earlier) { return earlier.expired(); });
    if (incoming_.size() >= max_handshakes) {
      incoming_.front().lock()->expire();
      incoming_.pop_front();
    }
    incoming_.push_back(handshake);

    Outcome failure;
    bool trusted = false;
    try {
      co_await channel.authenticate_as_acceptor(context_.secret);
      trusted = true;
      const Json request = co_await channel.receive();
      if (request.at("step") == "join") {
        co_await serve_join(channel, request, family);
      } else {
        co_await serve_hello(*handshake, channel, request);
      }
      co_return;
    } catch (const std::exception&) {
      failure = current_failure();
    }
    if (!trusted) context_.counters.refused_connections.add();
    log::at(failure.status == Status::peer_lost ? log::Level::debug : log::Level::warning,
            "refused a connection to {}: {}", address_.text(), failure.reason);
    if (failure.status != Status::peer_lost) co_await channel.send(Channel::refusal(failure));
  }

  Async<> serve_join(Channel& channel, const Json& request, int family) {
    const bool bulk = request.at("bulk");
    Descriptor file;
    if (family == AF_UNIX) file = co_await channel.receive_descriptor();
    const auto has_key = [&](const auto& other) {
      const auto alive = other.lock();
      return alive && !alive->key.empty() && request.at("key") == alive->key;
    };
    const auto found = std::ranges::find_if(incoming_, has_key);
    if (found == incoming_.end()) throw Error(Status::peer_lost, "the handshake has ended");
    const std::shared_ptr<Handshake> first = found->lock();
    // The pipe is made before the reply, so that a failure is the reply. It gets a descriptor of its own.
    Descriptor socket(fcntl(channel.socket().native_handle(), F_DUPFD_CLOEXEC, 0), "keep a connection");
    (bulk ? first->connection.bulk : first->connection.messages) =
        family == AF_UNIX ? shm::make_pipe(std::move(socket), file, ring_bytes(bulk), shm::End::acceptor,
                                           context_.ring_budget)
                          : tcp::make_pipe(std::move(socket));
    co_await channel.send(Json::object());
  }

  Async<> serve_hello(Handshake& handshake, Channel& channel, const Json& hello) {
    const std::string origin = fmt::format("{} {}", hello.at("incarnation").get<std::string>(),
                                           hello.at("dialed").get<std::string>());
    const std::string peer = parse_address(hello.at("address").get<std::string>()).text();
    handshake.connection.gpu_policy = gpu_policy_for(context_.config.transport, hello.value("asked", ""));
    Json reply = introduction();
    reply["key"] = handshake.key = random_token();
    Json request = co_await channel.ask(std::move(reply));
    while (request.at("step") == "verbs")
      request = co_await channel.ask(serve_verbs(handshake.connection, request));

    Connection& connection = handshake.connection;
    connection.transport = parse_transport(request.at("transport").get<std::string>());
    const bool verbs = connection.transport == Transport::verbs;
    if (connection.transport != Transport::shm) connection.messages.reset();
    if (verbs) connection.bulk.reset();
    if (!verbs) connection.direct.reset();
    if (!allows(connection.transport) || !(connection.bulk || connection.direct)) {
      throw Error(Status::mismatch, "the transport chosen was not set up");
    }
    while (!context_.retire(origin)) {
      co_await pause(1ms);
      handshake.check_time();
    }
    co_await channel.send(Json::object());
    if (!connection.messages) connection.messages = tcp::make_pipe(channel.release());
    context_.accepted(origin, peer, std::move(connection));
  }

  Json serve_verbs(Connection& connection, const Json& request) const {
    try {
      const std::size_t port = request.at("port");
      if (context_.fabric == nullptr || port >= context_.fabric->port_count()) {
        throw Error(Status::unavailable, "the peer has no such port");
      }
      const std::shared_ptr<DirectLane> lane = context_.fabric->make_lane(port);
      lane->connect(request.at("address").get<std::string>());
      adopt(connection, lane, request.at("from_port"));
      return {{"address", lane->address()}};
    } catch (const Error& error) {  // The dialer may have other ports or transports to try.
      connection.direct.reset();
      return Channel::refusal(error.outcome());
    }
  }

  const Context context_;
  const std::string incarnation_ = random_token();
  Address address_;
  bool warned_of_tcp_ = false;
  std::list<std::weak_ptr<Handshake>> incoming_;
  asio::io_context io_{1};
  std::thread thread_;
};

Connector::Connector(Context context) : impl_(std::make_unique<Impl>(std::move(context))) {}
Connector::~Connector() = default;

const Address& Connector::address() const { return impl_->address(); }

void Connector::dial(Address address, std::shared_ptr<Link> link) {
  impl_->dial(std::move(address), std::move(link));
}

}  // namespace kvferry
