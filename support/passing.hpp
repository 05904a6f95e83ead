// Descriptors over Unix sockets. Neither call blocks.
#pragma once

#include <cstdint>
#include <optional>

#include "support/descriptor.hpp"

namespace kvferry {

/// The unit on such a socket: a number, and perhaps a descriptor.
struct Parcel {
  std::uint64_t label = 0;
  Descriptor descriptor;
};

/// False if the socket is full or its peer has gone. A `descriptor` of -1 sends the label alone.
bool send_parcel(int socket, std::uint64_t label, int descriptor = -1);
/// Nothing if none has arrived. Throws Error once the peer has gone.
std::optional<Parcel> receive_parcel(int socket);

}  // namespace kvferry
