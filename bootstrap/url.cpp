#include <fmt/core.h>

#include "bootstrap/client.hpp"
#include "support/text.hpp"

namespace kvferry::bootstrap {

Address parse_url(std::string_view url) {
  const auto refuse = [&](std::string_view why) {
    return Error(
        Status::invalid_argument,
        fmt::format("'{}' is not a bootstrap URL such as http://HOST:PORT: {}", printable(url), why));
  };
  constexpr std::string_view scheme = "http://";
  std::string rest = trimmed(url);
  if (folded(rest).starts_with(scheme)) rest.erase(0, scheme.size());
  if (rest.find("://") != std::string::npos) throw refuse("the only scheme is http");
  while (rest.ends_with('/')) rest.pop_back();
  if (rest.find('/') != std::string::npos) throw refuse("it must have no path");
  Address address;
  try {
    address = parse_address(rest);
  } catch (const Error& error) {
    throw refuse(error.what());
  }
  if (address.port == 0) throw refuse("nothing listens on port 0");
  return address;
}

}  // namespace kvferry::bootstrap
