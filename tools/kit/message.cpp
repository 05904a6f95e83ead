#include "kit/message.hpp"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "kvferry/engine.hpp"

namespace kvferry::tools {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Message, kind, numbers, text)

std::uint64_t Message::at(const std::string& name) const {
  const auto found = numbers.find(name);
  if (found != numbers.end()) return found->second;
  throw Error(Status::mismatch, fmt::format("'{}' came without '{}'; do the releases differ?", kind, name));
}

void Message::expect(std::string_view wanted) const {
  if (kind != wanted) throw Error(Status::mismatch, fmt::format("expected '{}' but got '{}'", wanted, kind));
}

std::string encode(const Message& message) {
  return nlohmann::json(message).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

Message failure_message(const Error& error) {
  Message message{"failure", {}, fmt::format("{} {}", to_string(error.status()), error.what())};
  while (encode(message).size() > TransferOptions::max_notification_bytes) {
    message.text.resize(message.text.size() * 3 / 4);
  }
  return message;
}

Message decode(std::string_view line, std::string_view sender) {
  Message message;
  try {
    nlohmann::json::parse(line).get_to(message);
  } catch (const nlohmann::json::exception& error) {
    throw Error(Status::mismatch, fmt::format("{} sent a malformed message: {}", sender, error.what()));
  }
  if (message.kind != "failure") return message;
  const std::size_t blank = message.text.find(' ');
  throw Error(parse_status(message.text.substr(0, blank)),
              fmt::format("{}: {}", sender, message.text.substr(blank + 1)));
}

}  // namespace kvferry::tools
