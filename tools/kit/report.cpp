#include "kit/report.hpp"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <initializer_list>
#include <nlohmann/json.hpp>

#include "kit/system.hpp"
#include "kvferry/outcome.hpp"

namespace kvferry::tools {
namespace {

using Json = nlohmann::ordered_json;
using Table = std::vector<std::vector<std::string>>;

constexpr const char* erase_line = "\r\x1b[K";

std::string scaled(double number, double step, std::initializer_list<std::string_view> units) {
  const auto* unit = units.begin();
  for (; number >= step && unit + 1 != units.end(); ++unit) number /= step;
  return fmt::format("{:.4g} {}", number, *unit);
}

struct AsText {
  std::string operator()(bool value) const { return value ? "yes" : "no"; }
  std::string operator()(std::uint64_t value) const { return std::to_string(value); }
  std::string operator()(double value) const { return fmt::format("{:.{}f}", value, value < 1000 ? 2 : 0); }
  std::string operator()(const std::string& value) const { return printable(value); }
  std::string operator()(Bytes value) const {
    return scaled(static_cast<double>(value.count), 1024, {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"});
  }
  std::string operator()(Seconds value) const { return scaled(value.count * 1e6, 1000, {"us", "ms", "s"}); }
  std::string operator()(BytesPerSecond value) const {
    return scaled(value.count / 1e3, 1000, {"kB/s", "MB/s", "GB/s"});
  }
};

Json to_json(const Record& record) {
  const auto plain = [](const auto& value) -> Json {
    if constexpr (requires { value.count; }) {
      return value.count;
    } else {
      return value;
    }
  };
  Json object = Json::object();
  for (const Field& field : record) object[field.key] = std::visit(plain, field.value);
  return object;
}

void print_table(const Table& table) {
  std::vector<std::size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : table) {
    std::string line;
    for (std::size_t i = 0; i + 1 < row.size(); ++i) line += fmt::format("{:{}}", row[i], widths[i] + 2);
    print_line(line + row.back());
  }
}

void print_tables(const Report& report) {
  if (!report.list.empty()) {
    Table list(1);
    for (const Field& field : report.list.front()) list.front().push_back(field.label);
    for (const Record& record : report.list) {
      auto& row = list.emplace_back();
      for (const Field& field : record) row.push_back(to_text(field.value));
    }
    print_table(list);
    print_line("");
  }
  Table summary;
  for (const Field& field : report.summary) summary.push_back({field.label, to_text(field.value)});
  print_table(summary);
}

}  // namespace

std::string to_text(const Value& value) { return std::visit(AsText{}, value); }

void print_line(std::string_view text) {
  if (std::fputs(fmt::format("{}\n", text).c_str(), stdout) < 0 || std::fflush(stdout) != 0) {
    throw system_failure("write to stdout");
  }
}

void print(const Report& report, bool json) {
  if (!json) return print_tables(report);
  Json object = to_json(report.summary);
  for (const Record& record : report.list) object[report.list_key].push_back(to_json(record));
  print_line(object.dump(2, ' ', true, Json::error_handler_t::replace));
}

void print_verified(Report report, bool verified, bool json) {
  report.summary.push_back({"verified", "every byte correct", verified});
  print(report, json);
  if (!verified) throw Error(Status::failed, "the bytes that landed differ from those that were sent");
}

void complain(std::string_view text) {
  std::fputs(fmt::format("kvferry: {}\n", printable(text)).c_str(), stderr);
}

Progress::~Progress() {
  if (shown_) std::fputs(erase_line, stderr);
}

void Progress::show(std::string_view text) {
  if (isatty(STDERR_FILENO) == 0) return;
  // The cursor goes back to the start, so that a log line replaces this one instead of following it.
  std::fputs(fmt::format("{}{}\r", erase_line, printable(text)).c_str(), stderr);
  shown_ = true;
}

}  // namespace kvferry::tools
