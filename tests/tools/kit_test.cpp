#include <array>

#include "kit/baseline.hpp"
#include "kit/memory.hpp"
#include "kit/message.hpp"
#include "kit/timing.hpp"
#include "kit/values.hpp"
#include "tools/checks.hpp"

namespace kvferry::test {

using namespace tools;

TEST_CASE("numbers are whole and in range") {
  CHECK(parse_number("18446744073709551615", 0, UINT64_MAX) == UINT64_MAX);
  CHECK(parse_number(" 010\r\n", 0, 99) == 10);
  for (const char* text : {"", " ", "-1", "18446744073709551616", "1e3", "1.0", "1,024", "0x10", "7 rows"}) {
    check_refusal(thrown_by([&] { parse_number(text, 0, UINT64_MAX); }), "not a whole number");
  }
  check_refusal(thrown_by([] { parse_number("0", 1, 9); }), "from 1 to 9");
  check_refusal(thrown_by([] { parse_number("10", 1, 9); }), "from 1 to 9");
}

TEST_CASE("sizes take binary units") {
  for (const char* text : {"4096", "4096B", "4KiB", "4kib", "4 KiB", "4K", " 4k\r"}) {
    CHECK(parse_size(text) == 4096);
  }
  CHECK(parse_size("18MiB") == 18 << 20);
  CHECK(parse_size("3GiB") == std::uint64_t{3} << 30);
  for (const char* text :
       {"", "0", "-4KiB", "KiB", "1.5MiB", "4 pages", "16777216TiB", "18446744073709551616"}) {
    check_refusal(thrown_by([&] { parse_size(text); }), "is not a size");
  }
  check_refusal(thrown_by([] { parse_size("18MB"); }), "write MiB");
}

TEST_CASE("times are positive and finite") {
  CHECK(parse_seconds("30") == 30s);
  CHECK(parse_seconds("0.5s") == 500ms);
  CHECK(parse_seconds("0.0000001") == 1ms);
  for (const char* text : {"", "0", "-1", "nan", "inf", "1e30", "5m", "5ms", "0,5"}) {
    check_refusal(thrown_by([&] { parse_seconds(text); }), "seconds");
  }
}

TEST_CASE("port ranges rise") {
  CHECK(parse_ports("9000-9099").first == 9000);
  CHECK(parse_ports("9000 - 9099").last == 9099);
  CHECK(parse_ports("9000").last == 9000);
  for (const char* text : {"", "0-5", "9-8", "1-65536", "-5", "1-2-3"}) {
    check_refusal(thrown_by([&] { parse_ports(text); }), "range of ports");
  }
}

TEST_CASE("an engine on loopback is hidden from other hosts only") {
  for (const char* here :
       {"http://127.0.0.1:8998", "HTTP://LocalHost:8998/", "http://[::1]:1", "127.0.0.2:1"}) {
    CHECK_FALSE(hidden_from("127.0.0.1:4000", here));
  }
  for (const char* there : {"http://encode.example:8998", "192.0.2.7:8998", "http://[2001:db8::1]:8998"}) {
    CHECK(hidden_from("127.0.0.1:4000", there));
    CHECK(hidden_from("[::1]:4000", there));
    CHECK_FALSE(hidden_from("192.0.2.1:4000", there));
  }
  CHECK(any_port_of("0.0.0.0:9000") == "0.0.0.0:0");
  CHECK(any_port_of("::") == "[::]:0");
}

TEST_CASE("the pattern check finds any wrong byte, shift or seed") {
  std::vector<std::byte> bytes(2100);
  CHECK(is_clear(bytes));
  fill_pattern(bytes, 7, 3);
  CHECK(has_pattern(std::span(bytes).subspan(10), 7, 13));
  CHECK_FALSE(has_pattern(bytes, 8, 3));
  CHECK_FALSE(has_pattern(bytes, 7, 11));
  for (const std::size_t place : {0, 1023, 1024, 2099}) {
    std::vector<std::byte> holed = bytes;
    holed[place] = {};
    CHECK_FALSE(has_pattern(holed, 7, 3));
    clear(holed);
    holed[place] = bytes[place];
    CHECK_FALSE(is_clear(holed));
  }
}

TEST_CASE("frames may split pieces anywhere") {
  std::string pool = "..cd..ab..ef";
  const std::array<std::uint64_t, 3> offsets{6, 2, 10};
  const Scattered pieces{reinterpret_cast<std::byte*>(pool.data()), offsets, 2};
  std::string frame(4, ' ');
  pieces.pack(1, std::as_writable_bytes(std::span(frame)));
  CHECK(frame == "bcde");
  pieces.unpack(3, std::as_bytes(std::span("XYZ", 3)));
  CHECK(pool == "..cX..ab..YZ");
}

TEST_CASE("the median is of all samples, however many") {
  Samples samples;
  for (const double value : {9.0, 1.0, 2.0, 4.0}) samples.add(value);
  CHECK(samples.median() == 3);
  for (int value = 0; value < 100'000; ++value) samples.add(value);
  CHECK(samples.median() > 47'000);
  CHECK(samples.median() < 53'000);
}

TEST_CASE("a failure crosses to the other process, however long and odd its reason") {
  const std::string line = encode(failure_message({Status::too_large, "why\xff" + std::string(5000, '\n')}));
  CHECK(line.size() <= TransferOptions::max_notification_bytes);
  const Outcome thrown = thrown_by([&] { decode(line, "rank 1"); });
  CHECK(thrown.status == Status::too_large);
  CHECK(thrown.reason.starts_with("rank 1: why"));
  CHECK(thrown_by([] { decode("[1]", "rank 1"); }).status == Status::mismatch);
}

}  // namespace kvferry::test
