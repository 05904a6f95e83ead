#include "kvferry/bootstrap.hpp"

#include <memory>
#include <optional>

#include "commands.hpp"
#include "kit/report.hpp"
#include "kit/system.hpp"

namespace kvferry::tools {
namespace {

struct BootstrapOptions {
  BootstrapConfig server{};
  std::optional<std::chrono::milliseconds> timeout;
};

void run(const BootstrapOptions& options) {
  const Interrupts interrupts;
  const BootstrapServer server(options.server);
  print_line(server.url());
  while (!first_readable({interrupts.descriptor()}, options.timeout.value_or(std::chrono::hours(1)))) {
    if (options.timeout) return;
  }
}

}  // namespace

Command bootstrap_command() {
  const auto options = std::make_shared<BootstrapOptions>();
  BootstrapConfig& server = options->server;
  return {
      .name = "bootstrap",
      .summary = "Run the HTTP server at which senders and receivers meet",
      .details =
          "It prints its URL, then serves until SIGINT or SIGTERM.\n"
          "For other hosts: kvferry bootstrap --listen 0.0.0.0:8998",
      .flags = {{"--listen", "HOST:PORT", "Where to listen; port 0 takes a free one", into(server.listen),
                 server.listen},
                {"--advertise", "HOST[:PORT]", "What the URL names, if not that address",
                 into(server.advertise)},
                {"--timeout", "SECONDS", "Stop after this long (default: never)",
                 into(options->timeout, parse_seconds)}},
      .run = [options](const Given&) { run(*options); },
  };
}

}  // namespace kvferry::tools
