#include "commands.hpp"
#include "kit/report.hpp"
#include "kvferry/bootstrap.hpp"

namespace kvferry::tools {

Command token_command() {
  return {
      .name = "token",
      .summary = "Print the bearer token that changes to a bootstrap server need",
      .details =
          "Send it as \"Authorization: Bearer TOKEN\". It is derived from the secret, which comes from\n"
          "KVFERRY_SECRET, the file that KVFERRY_SECRET_FILE names, or ~/.config/kvferry/secret.",
      .run = [](const Given&) { print_line(bootstrap_token()); },
  };
}

}  // namespace kvferry::tools
