#include "support/passing.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "kvferry/outcome.hpp"

namespace kvferry {
namespace {

struct Envelope {
  explicit Envelope(std::uint64_t& label) : content{&label, sizeof label} {
    header.msg_iov = &content;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));  // Without padding, which would admit a second one.
  }

  iovec content;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

bool send_parcel(int socket, std::uint64_t label, int descriptor) {
  Envelope envelope(label);
  if (descriptor < 0) {
    envelope.header.msg_controllen = 0;
  } else {
    cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
    rights->cmsg_len = CMSG_LEN(sizeof descriptor);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), &descriptor, sizeof descriptor);
  }
  return sendmsg(socket, &envelope.header, MSG_DONTWAIT | MSG_NOSIGNAL) == sizeof label;
}

std::optional<Parcel> receive_parcel(int socket) {
  Parcel parcel;
  Envelope envelope(parcel.label);
  const ssize_t size = recvmsg(socket, &envelope.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0 && errno == EAGAIN) return std::nullopt;
  const cmsghdr* rights = size > 0 ? CMSG_FIRSTHDR(&envelope.header) : nullptr;
  if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights), sizeof number);
    parcel.descriptor = Descriptor(number, "receive a descriptor");
  }
  if (size != sizeof parcel.label) throw Error(Status::peer_lost, "the peer closed the connection");
  return parcel;
}

}  // namespace kvferry
