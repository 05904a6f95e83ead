#include "bootstrap/protocol.hpp"

#include <fmt/core.h>

#include <charconv>
#include <limits>
#include <nlohmann/json.hpp>

#include "support/text.hpp"

namespace kvferry::bootstrap {
namespace {

using Json = nlohmann::json;

std::string dump(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

// Ids are strings, because many JSON readers round numbers past 2^53.
Json write(std::uint64_t id) { return std::to_string(id); }

Json write(const Sender& sender) {
  return {{"id", sender.id},           {"address", sender.address}, {"node", sender.node},
          {"tp_size", sender.tp_size}, {"tp_rank", sender.tp_rank}, {"dp_size", sender.dp_size},
          {"dp_rank", sender.dp_rank}, {"pp_size", sender.pp_size}, {"pp_rank", sender.pp_rank}};
}

Json write(const Ended& ended) {
  Json json;
  json["room"] = write(ended.room);
  json["status"] = to_string(ended.outcome.status);
  if (!ended.outcome.reason.empty()) json["reason"] = ended.outcome.reason;
  return json;
}

Json write(const Group& group) { return {{"senders", group.ranks}, {"pp_size", group.pp_size}}; }

Json write(const Located& located) {
  Json json = write(located.senders);
  json["room"] = write(located.room);
  return json;
}

template <class Item>
Json write(const std::vector<Item>& items) {
  Json json = Json::array();
  for (const Item& item : items) json.push_back(write(item));
  return json;
}

[[noreturn]] void refuse(std::string_view field, std::string_view rule,
                         Status status = Status::invalid_argument) {
  throw Error(status, fmt::format("{} {}", field, rule));
}

/// A value and its name, for errors. A null value counts as missing.
class Field {
 public:
  Field(const Json* value, std::string_view name) : value_(value), name_(name) {}

  explicit operator bool() const { return value_ != nullptr && !value_->is_null(); }

  Field operator[](std::string_view name) const {
    if (!json().is_object()) refuse(name_, "must be a JSON object");
    const auto found = json().find(name);
    return {found == json().end() ? nullptr : &*found, name};
  }

  [[nodiscard]] const Json& json() const {
    if (!*this) refuse(name_, "is missing");
    return *value_;
  }

  [[nodiscard]] const std::string& text() const {
    if (!json().is_string()) refuse(name_, "must be a string");
    return json().get_ref<const std::string&>();
  }

  [[nodiscard]] const std::string& name() const {
    if (text().size() > max_name_bytes) {
      refuse(name_, fmt::format("is longer than {} bytes", max_name_bytes), Status::too_large);
    }
    return text();
  }

  [[nodiscard]] bool flag() const {
    if (*this && !json().is_boolean()) refuse(name_, "must be true or false");
    return *this && json().get<bool>();
  }

  template <class Number>
  [[nodiscard]] Number number(Number least = 0, Number most = std::numeric_limits<Number>::max()) const {
    const std::string digits = json().is_string() ? trimmed(text()) : dump(json());
    Number number = 0;
    const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
    if (error != std::errc() || end != digits.data() + digits.size() || number < least || number > most) {
      refuse(name_, fmt::format("must be a whole number from {} to {}", least, most));
    }
    return number;
  }

  /// A missing list is empty.
  template <class Item>
  [[nodiscard]] std::vector<Item> list(Item (*read)(Field), std::size_t most = max_rooms_per_message) const {
    std::vector<Item> items;
    if (!*this) return items;
    if (!json().is_array()) refuse(name_, "must be a list");
    if (json().size() > most) refuse(name_, fmt::format("has more than {} entries", most), Status::too_large);
    items.reserve(json().size());
    for (const Json& item : json()) items.push_back(read({&item, name_}));
    return items;
  }

 private:
  const Json* value_;
  std::string_view name_;
};

RoomId read_room(Field field) { return field.number<RoomId>(); }
LeaseId read_lease(Field field) { return field ? field.number<LeaseId>() : no_lease; }
std::string read_node(Field field) { return field ? field.name() : ""; }
std::string read_address(Field field) { return parse_address(field.name()).text(); }
std::uint32_t read_size(Field field) { return field.number<std::uint32_t>(1, max_ranks); }
std::uint32_t read_rank(Field field, std::uint32_t size) { return field.number<std::uint32_t>(0, size - 1); }

Group read_group(Field field) {
  Group group{field["senders"].list(read_address, max_ranks), read_size(field["pp_size"])};
  if (group.ranks.empty() || group.ranks.size() % group.pp_size != 0)
    refuse("senders", "do not fill their stages");
  return group;
}

Located read_located(Field field) { return {read_room(field["room"]), read_group(field)}; }

Ended read_ended(Field field) {
  const Outcome outcome{parse_status(field["status"].name()), field["reason"] ? field["reason"].text() : ""};
  return {read_room(field["room"]), clipped(outcome)};
}

Ended read_failure(Field field) {
  Ended ended = read_ended(field);
  if (ended.outcome.landed()) refuse("status", "must be a failure");
  return ended;
}

Sender read_sender(Field field) {
  Sender sender{field["id"].name(), read_address(field["address"]), read_node(field["node"])};
  if (field["tp_size"]) sender.tp_size = read_size(field["tp_size"]);
  if (field["dp_size"]) sender.dp_size = read_size(field["dp_size"]);
  if (field["tp_rank"]) sender.tp_rank = read_rank(field["tp_rank"], sender.tp_size);
  if (field["dp_rank"]) sender.dp_rank = read_rank(field["dp_rank"], sender.dp_size);
  if (field["pp_size"]) sender.pp_size = read_size(field["pp_size"]);
  if (field["pp_rank"]) sender.pp_rank = read_rank(field["pp_rank"], sender.pp_size);
  if (std::uint64_t{sender.group_size()} * sender.dp_size > max_ranks) {
    refuse("pp_size x tp_size x dp_size", fmt::format("is more than {}", max_ranks));
  }
  return sender;
}

void read(Field body, Update& update) {
  update = {read_sender(body["sender"]), body["claim"].list(read_room), body["release"].list(read_ended)};
}

void read(Field body, Renewal& renewal) {
  renewal = {read_sender(body["sender"]), read_lease(body["lease"])};
}

void read(Field body, Search& search) {
  search = {body["id"].name(), read_lease(body["lease"]), body["rooms"].list(read_room),
            body["forget"].list(read_room), body["wait"].flag()};
}

void read(Field body, Endings& endings) { endings = {body["ended"].list(read_failure)}; }

void read(Field body, News& news) {
  news = {body["lease"].number<LeaseId>(), body["owner"].flag(), body["ended"].list(read_failure)};
}

void read(Field body, Answers& answers) {
  answers = {body["lease"].number<LeaseId>(), body["found"].list(read_located),
             body["ended"].list(read_failure), body["every_room"].list(read_group, max_ranks)};
}

std::string read_card(Field field) {
  if (field.text().size() > Attendance::max_card_bytes) {
    refuse("a card", fmt::format("is longer than {} bytes", Attendance::max_card_bytes), Status::too_large);
  }
  return field.text();
}

void read(Field body, Attendance& attendance) {
  const std::uint32_t size = read_size(body["size"]);
  attendance = {read_node(body["group"]), size, read_rank(body["rank"], size), read_card(body["card"])};
}

void read(Field body, Roll& roll) {
  roll = {body["cards"].list(read_card, max_ranks),
          body["missing"].list(+[](Field field) { return read_rank(field, max_ranks); }, max_ranks)};
}

void read(Field body, Registration& registration) {
  constexpr std::size_t max_cache_bytes = std::size_t{1} << 20;
  registration.node = read_node(body["node"]);
  NodeFacts& facts = registration.facts;
  facts.world_size = read_size(body["world_size"]);
  facts.dp_size = body["dp_size"].number<std::uint32_t>(1, facts.world_size);
  if (body["pp_size"]) facts.pp_size = read_size(body["pp_size"]);
  Json cache = Json::object();
  for (const char* name : {"cache_layout", "cache_fields_by_stage"}) {
    if (body[name]) cache[name] = body[name].json();
  }
  facts.cache = dump(cache);
  if (facts.cache.size() > max_cache_bytes) {
    refuse("the cache's description", fmt::format("is longer than {} bytes", max_cache_bytes));
  }
  registration.engine_rank = read_rank(body["engine_rank"], max_ranks);
  const Address address{body["rank_ip"].name(), body["rank_port"].number<std::uint16_t>()};
  if (folded(body["role"].name()) == "prefill") registration.address = address;
}

// The parser's own callback could do this, but it takes quadratic time over a list of objects.
void check_nesting(std::string_view body) {
  std::ptrdiff_t depth = 0;
  bool quoted = false;
  for (std::size_t i = 0; i < body.size(); ++i) {
    if (body[i] == '\\') {
      ++i;
    } else if (body[i] == '"') {
      quoted = !quoted;
    } else if (!quoted && (body[i] == ']' || body[i] == '}')) {
      --depth;
    } else if (!quoted && (body[i] == '[' || body[i] == '{') && ++depth > max_json_depth) {
      refuse("the body", fmt::format("is nested more than {} deep", max_json_depth), Status::too_large);
    }
  }
}

}  // namespace

std::string encode(const Update& update) {
  return dump(
      {{"sender", write(update.sender)}, {"claim", write(update.claim)}, {"release", write(update.release)}});
}

std::string encode(const Renewal& renewal) {
  return dump({{"sender", write(renewal.sender)}, {"lease", write(renewal.lease)}});
}

std::string encode(const Search& search) {
  return dump({{"id", search.id},
               {"lease", write(search.lease)},
               {"rooms", write(search.rooms)},
               {"forget", write(search.forget)},
               {"wait", search.wait}});
}

std::string encode(const Endings& endings) { return dump({{"ended", write(endings.ended)}}); }

std::string encode(const News& news) {
  return dump({{"lease", write(news.lease)}, {"owner", news.owner}, {"ended", write(news.ended)}});
}

std::string encode(const Answers& answers) {
  Json json = {
      {"lease", write(answers.lease)}, {"found", write(answers.found)}, {"ended", write(answers.ended)}};
  if (!answers.every_room.empty()) json["every_room"] = write(answers.every_room);
  return dump(json);
}

std::string encode(const Attendance& attendance) {
  return dump({{"group", attendance.group},
               {"size", attendance.size},
               {"rank", attendance.rank},
               {"card", attendance.card}});
}

std::string encode(const Roll& roll) { return dump({{"cards", roll.cards}, {"missing", roll.missing}}); }

std::string encode_sizes(const std::optional<NodeFacts>& facts) {
  Json json = facts ? Json::parse(facts->cache) : Json::object();
  json["prefill_tp_size"] = facts ? Json(facts->world_size) : Json();
  json["prefill_dp_size"] = facts ? Json(facts->dp_size) : Json();
  json["prefill_pp_size"] = facts ? facts->pp_size : 1;
  return dump(json);
}

std::string encode_route(const Address& address) {
  return dump({{"rank_ip", address.host}, {"rank_port", address.port}});
}

template <class Message>
Message decode(std::string_view body) {
  check_nesting(body);
  Json json;
  try {
    json = Json::parse(body);
  } catch (const Json::exception& error) {
    refuse("the body is not JSON:", std::string_view(error.what()).substr(0, max_reason_bytes));
  }
  Message message;
  read({&json, "the body"}, message);
  return message;
}

template Update decode(std::string_view);
template Renewal decode(std::string_view);
template Search decode(std::string_view);
template Endings decode(std::string_view);
template News decode(std::string_view);
template Answers decode(std::string_view);
template Attendance decode(std::string_view);
template Roll decode(std::string_view);
template Registration decode(std::string_view);

Outcome clipped(const Outcome& outcome) {
  return {outcome.status, outcome.reason.substr(0, max_reason_bytes)};
}

}  // namespace kvferry::bootstrap
