#pragma once

#include <memory>

#include "support/descriptor.hpp"
#include "transport/pipe.hpp"

namespace kvferry::tcp {

/// A pipe over a connected TCP socket.
std::unique_ptr<Pipe> make_pipe(Descriptor socket);

}  // namespace kvferry::tcp
