#include "kit/values.hpp"

#include <algorithm>
#include <cctype>
#include <charconv>

namespace kvferry::tools {
namespace {

constexpr std::chrono::seconds longest_time = std::chrono::weeks(1);

template <class Number>
std::optional<Number> read_whole(std::string_view text) {
  text = trim(text);
  Number number{};
  const char* const first = std::to_address(text.begin());
  const auto parsed = std::from_chars(first, first + text.size(), number);
  if (parsed.ec != std::errc() || parsed.ptr != first + text.size()) return std::nullopt;
  return number;
}

bool is_loopback(std::string_view address) {
  const std::string host = fold(host_of(address));
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

}  // namespace

std::string_view trim(std::string_view text) {
  constexpr std::string_view blanks = " \t\r\n";
  constexpr std::string_view byte_order_mark = "\xEF\xBB\xBF";
  if (text.starts_with(byte_order_mark)) text.remove_prefix(byte_order_mark.size());
  text.remove_prefix(std::min(text.find_first_not_of(blanks), text.size()));
  return text.substr(0, text.find_last_not_of(blanks) + 1);
}

std::string fold(std::string_view text) {
  std::string result(trim(text));
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

std::uint64_t parse_number(std::string_view text, std::uint64_t least, std::uint64_t most) {
  const auto number = read_whole<std::uint64_t>(text);
  if (!number || *number < least || *number > most) {
    throw bad_input("'{}' is not a whole number from {} to {}", text, least, most);
  }
  return *number;
}

std::uint64_t parse_size(std::string_view text) {
  const std::string size = fold(text);
  const std::size_t digits = std::min(size.find_first_not_of("0123456789"), size.size());
  const auto count = read_whole<std::uint64_t>(size.substr(0, digits));
  const std::string unit = fold(size.substr(digits));

  std::uint64_t scale = unit.empty() || unit == "b" ? 1 : 0;
  std::uint64_t next = 1;
  for (const std::string prefix : {"K", "M", "G", "T"}) {
    next *= 1024;
    if (unit == fold(prefix) || unit == fold(prefix + "iB")) scale = next;
    if (unit == fold(prefix + "B")) {
      throw bad_input("'{}' may count in thousands or in 1,024s; write {}iB or plain bytes", text, prefix);
    }
  }
  const auto bytes = product({count.value_or(0), scale});
  if (bytes.value_or(0) == 0) {
    throw bad_input("'{}' is not a size from 1 byte to 16 EiB, such as 4096, 4KiB or 18MiB", text);
  }
  return *bytes;
}

std::chrono::milliseconds parse_seconds(std::string_view text) {
  std::string number = fold(text);
  if (number.ends_with('s')) number.pop_back();
  const double seconds = read_whole<double>(number).value_or(0);
  if (seconds > 0 && seconds <= static_cast<double>(longest_time.count())) {
    return std::chrono::ceil<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
  }
  throw bad_input("'{}' is not a number of seconds above 0 and up to {}", text, longest_time.count());
}

PortRange parse_ports(std::string_view text) {
  const std::size_t dash = text.find('-');
  const auto first = read_whole<std::uint16_t>(text.substr(0, dash));
  const auto last = dash == std::string_view::npos ? first : read_whole<std::uint16_t>(text.substr(dash + 1));
  if (!first || !last || *first == 0 || *last < *first) {
    throw bad_input("'{}' is not a rising range of ports from 1 to 65535, such as 9000-9099", text);
  }
  return {*first, *last};
}

std::optional<std::uint64_t> product(std::initializer_list<std::uint64_t> factors) {
  std::uint64_t result = 1;
  for (const std::uint64_t factor : factors) {
    if (__builtin_mul_overflow(result, factor, &result)) return std::nullopt;
  }
  return result;
}

std::string host_of(std::string_view address) {
  address = trim(address);
  if (const std::size_t scheme = address.find("://"); scheme != std::string_view::npos) {
    address.remove_prefix(scheme + 3);
  }
  address = address.substr(0, address.find('/'));
  if (address.starts_with('[')) return std::string(address.substr(1, address.find(']') - 1));
  const bool bare_ipv6 = std::ranges::count(address, ':') > 1;
  return std::string(bare_ipv6 ? address : address.substr(0, address.find(':')));
}

std::string any_port_of(std::string_view address) {
  const std::string host = host_of(address);
  return host.find(':') == std::string::npos ? host + ":0" : "[" + host + "]:0";
}

bool hidden_from(std::string_view own, std::string_view other) {
  return is_loopback(own) && !is_loopback(other);
}

}  // namespace kvferry::tools
