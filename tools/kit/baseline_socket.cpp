// A bare TCP connection: frames of payload one way, and one byte back when all are placed.
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <climits>

#include "kit/baseline.hpp"
#include "kit/system.hpp"

namespace kvferry::tools {
namespace {

constexpr std::uint64_t frame_bytes = 256 << 10;
constexpr std::size_t packed = 0;

enum class Direction : std::uint8_t { out, in };

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList resolve(const std::string& host, std::uint64_t port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* list = nullptr;
  if (const int code = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list); code != 0) {
    throw Error(Status::failed, fmt::format("cannot resolve {}: {}", host, gai_strerror(code)));
  }
  return {list, freeaddrinfo};
}

// An accepted connection inherits both options. Reno, because BBR's pacing costs up to half the rate.
Handle tuned_socket(const addrinfo& address) {
  Handle made(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "make a socket");
  const int on = 1;
  const std::string reno = "reno";
  if (setsockopt(made.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on) != 0 ||
      setsockopt(made.get(), IPPROTO_TCP, TCP_CONGESTION, reno.data(), reno.size()) != 0) {
    throw system_failure("tune the baseline's socket");
  }
  return made;
}

class BareSocket final : public Baseline {
 public:
  /// At the target. The connection must start with `password`, since it gets to write the pool.
  BareSocket(const Scattered& pieces, const Deadline& deadline, Handle listener, std::uint64_t password)
      : pieces_(pieces), deadline_(deadline), listener_(std::move(listener)), password_(password) {}

  /// At the source.
  BareSocket(const Scattered& pieces, const Deadline& deadline, const addrinfo& target,
             std::uint64_t password)
      : pieces_(pieces), deadline_(deadline), socket_(tuned_socket(target)), password_(password) {
    if (connect(socket_.get(), target.ai_addr, target.ai_addrlen) != 0 && errno != EINPROGRESS) {
      throw system_failure("connect the baseline's socket");
    }
    move_all(Direction::out, &password_, sizeof password_);
  }

  [[nodiscard]] std::vector<std::string> methods() const override { return {"packed", "vectored"}; }

  void write(std::size_t method) override {
    for (std::uint64_t position = 0; position < pieces_.bytes();) {
      if (method == packed) {
        const std::span<std::byte> frame = frame_at(position);
        pieces_.pack(position, frame);
        move_all(Direction::out, frame.data(), frame.size());
        position += frame.size();
      } else {
        position += move_pieces(Direction::out, position);
      }
    }
    move_all(Direction::in, frame_.data(), 1);
  }

  void take(std::size_t method) override {
    if (!socket_) accept_source();
    for (std::uint64_t position = 0; position < pieces_.bytes();) {
      if (method == packed) {
        iovec frame{frame_.data(), frame_at(position).size()};
        const std::size_t size = move_some(Direction::in, {&frame, 1});
        pieces_.unpack(position, {frame_.data(), size});
        position += size;
      } else {
        position += move_pieces(Direction::in, position);
      }
    }
    move_all(Direction::out, frame_.data(), 1);
  }

 private:
  void accept_source() {
    spin_until(deadline_, [&] { return first_readable({listener_.get()}, {}).has_value(); });
    socket_ =
        Handle(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept the baseline's socket");
    listener_ = Handle();
    std::uint64_t offered = 0;
    move_all(Direction::in, &offered, sizeof offered);
    if (offered != password_)
      throw Error(Status::unauthorized, "a stranger connected to the baseline's socket");
  }

  std::span<std::byte> frame_at(std::uint64_t position) {
    return {frame_.data(), std::min(frame_bytes, pieces_.bytes() - position)};
  }

  std::size_t move_pieces(Direction direction, std::uint64_t position) {
    parts_.clear();
    pieces_.each_part(position, std::min(frame_at(position).size(), (IOV_MAX - 1) * pieces_.piece_size),
                      [&](std::byte* address, std::size_t length) { parts_.push_back({address, length}); });
    return move_some(direction, parts_);
  }

  void move_all(Direction direction, void* data, std::size_t size) {
    for (std::size_t done = 0; done < size;) {
      iovec rest{static_cast<std::byte*>(data) + done, size - done};
      done += move_some(direction, {&rest, 1});
    }
  }

  std::size_t move_some(Direction direction, std::span<iovec> parts) {
    msghdr header{};
    header.msg_iov = parts.data();
    header.msg_iovlen = parts.size();
    ssize_t moved = 0;
    spin_until(deadline_, [&] {
      moved = direction == Direction::out ? sendmsg(socket_.get(), &header, MSG_DONTWAIT | MSG_NOSIGNAL)
                                          : recvmsg(socket_.get(), &header, MSG_DONTWAIT);
      return moved >= 0 || errno != EAGAIN;
    });
    if (moved < 0) throw system_failure("use the baseline's socket", Status::peer_lost);
    if (moved == 0) throw Error(Status::peer_lost, "the baseline's other side hung up");
    return static_cast<std::size_t>(moved);
  }

  Scattered pieces_;
  Deadline deadline_;
  Handle listener_;
  Handle socket_;
  std::uint64_t password_;
  std::vector<std::byte> frame_ = std::vector<std::byte>(frame_bytes);
  std::vector<iovec> parts_;
};

}  // namespace

BaselineOffer offer_socket(const Scattered& target, const Deadline& deadline,
                           const std::string& listen_host) {
  const AddressList address = resolve(listen_host, 0);
  Handle listener = tuned_socket(*address);
  sockaddr_in6 bound{};  // Both families keep the port in the same place.
  socklen_t size = sizeof bound;
  if (bind(listener.get(), address->ai_addr, address->ai_addrlen) != 0 || listen(listener.get(), 1) != 0 ||
      getsockname(listener.get(), reinterpret_cast<sockaddr*>(&bound), &size) != 0) {
    throw system_failure("listen for the baseline's socket");
  }
  const std::uint64_t password = random_id();
  return {std::make_unique<BareSocket>(target, deadline, std::move(listener), password),
          {"reply", {{"port", ntohs(bound.sin6_port)}, {"password", password}}}};
}

std::unique_ptr<Baseline> join_socket(const Scattered& source, const Deadline& deadline,
                                      const std::string& host, const Message& invitation) {
  return std::make_unique<BareSocket>(source, deadline, *resolve(host, invitation.at("port")),
                                      invitation.at("password"));
}

}  // namespace kvferry::tools
