#include "transport/tcp/socket_pipe.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <string_view>
#include <vector>

#include "kvferry/outcome.hpp"

namespace kvferry::tcp {
namespace {

constexpr std::size_t packing_bytes = 256 << 10;  // Stays in the second-level cache.
constexpr std::size_t read_ahead_bytes = 16 << 10;
constexpr std::size_t max_vectors = 256;

using Vectors = std::array<iovec, max_vectors>;

// Nothing stays in it between calls, so it belongs to the thread and a peer costs no memory.
std::span<std::byte> packing_buffer(std::size_t limit) {
  thread_local std::vector<std::byte> buffer(packing_bytes);
  return std::span(buffer).first(std::min(limit, packing_bytes));
}

// The kernel takes small pieces one cache miss at a time, so packing them first is faster.
bool worth_packing(Cursor ahead) {
  constexpr std::size_t sample_runs = 8;
  std::uint64_t sample_bytes = sample_runs * 8192;
  for (std::size_t i = 0; i < sample_runs; ++i) {
    sample_bytes -= ahead.next(sample_bytes).length;
    if (sample_bytes == 0 || ahead.done()) return false;
  }
  return true;
}

// Lists runs from position `count` on, and returns how many bytes they hold. Leaves one vector free.
std::size_t list_runs(Cursor& cursor, std::size_t limit, Vectors& vectors, std::size_t& count) {
  std::size_t bytes = 0;
  while (count + 1 < vectors.size() && bytes < limit) {
    const Run run = cursor.next(limit - bytes);
    vectors[count++] = {run.data(), run.length};
    bytes += run.length;
  }
  return bytes;
}

bool stays_on_this_host(int socket) {
  std::array<sockaddr_in6, 2> ends{};
  socklen_t size = sizeof(sockaddr_in6);
  getsockname(socket, reinterpret_cast<sockaddr*>(ends.data()), &size);
  getpeername(socket, reinterpret_cast<sockaddr*>(&ends[1]), &size);
  ends[0].sin6_port = ends[1].sin6_port;  // In the same place for IPv4.
  return std::memcmp(ends.data(), &ends[1], size) == 0;
}

class SocketPipe final : public Pipe {
 public:
  explicit SocketPipe(Descriptor socket) : socket_(std::move(socket)) {
    const int on = 1;
    setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    if (stays_on_this_host(
            socket_.get())) {  // There is no network to protect, and BBR's pacing halves the rate.
      constexpr std::string_view unpaced = "reno";
      setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, unpaced.data(), unpaced.size());
    }
  }

  std::size_t write(std::span<const std::byte> head, Cursor& payload, std::size_t limit,
                    std::span<const std::byte> tail) override {
    if (full_ && !has(POLLOUT)) return 0;
    Vectors vectors;  // NOLINT(*-member-init): only the first `count` are used.
    std::size_t count = 0;
    vectors[count++] = {const_cast<std::byte*>(head.data()), head.size()};
    Cursor ahead = payload;
    std::size_t offered = head.size();
    if (limit > 0 && worth_packing(payload)) {
      const std::span<std::byte> packed = packing_buffer(limit);
      gather(ahead, packed);
      vectors[count++] = {packed.data(), packed.size()};
      offered += packed.size();
    } else {
      offered += list_runs(ahead, limit, vectors, count);
    }
    const std::size_t payload_end = offered;
    if (offered == head.size() + limit) {
      vectors[count++] = {const_cast<std::byte*>(tail.data()), tail.size()};
      offered += tail.size();
    }
    const msghdr message = message_of(vectors, count);
    const std::size_t sent = checked(sendmsg(socket_.get(), &message, MSG_DONTWAIT | MSG_NOSIGNAL));
    full_ = sent < offered;
    if (sent >= payload_end) {
      payload = ahead;
    } else if (sent > head.size()) {
      payload.skip(sent - head.size());
    }
    return sent;
  }

  std::size_t read(std::span<std::byte> into) override {
    if (unread_.empty()) {
      if (into.size() >= read_ahead_.size()) return receive(into);
      unread_ = std::span(read_ahead_).first(receive(read_ahead_));
    }
    const std::span<const std::byte> taken = take_unread(into.size());
    std::ranges::copy(taken, into.begin());
    return taken.size();
  }

  std::size_t read(Cursor& into, std::size_t limit, Stores stores) override {
    if (!unread_.empty() || worth_packing(into)) {
      const std::span<const std::byte> packed = unread_.empty() ? receive_packed(limit) : take_unread(limit);
      scatter(packed, into, stores);
      return packed.size();
    }
    Vectors vectors;  // NOLINT(*-member-init): only the first `count` are used.
    std::size_t count = 0;
    Cursor ahead = into;
    list_runs(ahead, limit, vectors, count);
    msghdr message = message_of(vectors, count);
    const std::size_t received = checked(recvmsg(socket_.get(), &message, MSG_DONTWAIT));
    into.skip(received);
    return received;
  }

  [[nodiscard]] int descriptor() const override { return socket_.get(); }
  [[nodiscard]] bool watch_writable() const override { return true; }
  bool hung_up() override { return has(POLLRDHUP); }

  void drop_on_close() override {
    const linger reset{.l_onoff = 1, .l_linger = 0};
    setsockopt(socket_.get(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  }

 private:
  static msghdr message_of(Vectors& vectors, std::size_t count) {
    msghdr message{};
    message.msg_iov = vectors.data();
    message.msg_iovlen = count;
    return message;
  }

  static std::size_t checked(ssize_t result) {
    if (result > 0) return static_cast<std::size_t>(result);
    if (result == 0) throw Error(Status::peer_lost, "the peer closed the connection");
    if (errno == EAGAIN) return 0;
    throw Error(errno == EFAULT ? Status::failed : Status::peer_lost,
                "the connection broke: " + errno_text());
  }

  [[nodiscard]] bool has(short event) const {
    pollfd watched{socket_.get(), event, 0};
    return poll(&watched, 1, 0) > 0;
  }

  std::size_t receive(std::span<std::byte> into) {
    return checked(recv(socket_.get(), into.data(), into.size(), MSG_DONTWAIT));
  }

  std::span<const std::byte> receive_packed(std::size_t limit) {
    const std::span<std::byte> buffer = packing_buffer(limit);
    return buffer.first(receive(buffer));
  }

  std::span<const std::byte> take_unread(std::size_t limit) {
    const std::size_t size = std::min(limit, unread_.size());
    return std::exchange(unread_, unread_.subspan(size)).first(size);
  }

  Descriptor socket_;
  bool full_ = false;  // Packing for a full socket would be wasted.
  std::array<std::byte, read_ahead_bytes> read_ahead_{};
  std::span<const std::byte> unread_;
};

}  // namespace

std::unique_ptr<Pipe> make_pipe(Descriptor socket) { return std::make_unique<SocketPipe>(std::move(socket)); }

}  // namespace kvferry::tcp
