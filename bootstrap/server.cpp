#include "bootstrap/http_server.hpp"
#include "bootstrap/service.hpp"
#include "kvferry/bootstrap.hpp"

namespace kvferry {

class BootstrapServer::Impl {
 public:
  explicit Impl(const BootstrapConfig& config)
      : service_(Secret(config.secret), config.embedded),
        http_(parse_address(config.listen, default_port), service_.handlers(),
              [this](bootstrap::Time now) { service_.tick(now); }),
        advertised_(advertised_address(http_.bound(), config.advertise)) {}

  [[nodiscard]] std::uint16_t port() const { return http_.bound().port; }
  [[nodiscard]] std::string url() const { return "http://" + advertised_.text(); }

 private:
  static constexpr std::uint16_t default_port = 8998;

  bootstrap::Service service_;
  bootstrap::HttpServer http_;
  Address advertised_;
};

BootstrapServer::BootstrapServer(const BootstrapConfig& config) : impl_(std::make_unique<Impl>(config)) {}
BootstrapServer::~BootstrapServer() = default;

std::uint16_t BootstrapServer::port() const { return impl_->port(); }
std::string BootstrapServer::url() const { return impl_->url(); }

std::string bootstrap_token(const std::string& secret) {
  return Secret(secret).prove(bootstrap::token_label);
}

}  // namespace kvferry
