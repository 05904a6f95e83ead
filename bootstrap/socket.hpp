// Only for the two files that use Beast.
#pragma once

#include <sys/socket.h>

#include <utility>  // Boost 1.74's Asio needs it first.
//
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>

#include "support/descriptor.hpp"

namespace kvferry::bootstrap {

namespace asio = boost::asio;
using Tcp = asio::ip::tcp;
using ErrorCode = boost::system::error_code;
using Executor = asio::io_context::executor_type;

/// An Asio socket or acceptor on a Descriptor. Asio's own descriptors would survive fork and exec, and keep
/// a dead process's port and leases alive.
template <class Base>
class Borrowed : public Base {
 public:
  explicit Borrowed(asio::io_context& context) : Base(context.get_executor()) {}
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() { reset(); }

  /// These two throw.
  void adopt(const Tcp& protocol, Descriptor descriptor) {
    reset();
    descriptor_ = std::move(descriptor);
    this->assign(protocol, descriptor_.get());
    this->set_option(Tcp::no_delay(true));
  }
  void create(const Tcp& protocol) {
    adopt(protocol, {::socket(protocol.family(), SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket"});
  }

  /// Closes it, and aborts what is pending.
  void reset() {
    ErrorCode ignored;
    this->release(ignored);
    descriptor_ = {};
  }

 private:
  Descriptor descriptor_;
};

using Socket = Borrowed<asio::basic_stream_socket<Tcp, Executor>>;

}  // namespace kvferry::bootstrap
