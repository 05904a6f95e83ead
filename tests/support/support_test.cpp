#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "common/catch.hpp"
#include "kvferry/dtype.hpp"
#include "support/address.hpp"
#include "support/descriptor.hpp"
#include "support/library.hpp"
#include "support/secret.hpp"

namespace kvferry::test {
namespace {

namespace fs = std::filesystem;

// An environment with no secret in it, and an empty home.
class BareHome {
 public:
  BareHome() {
    folder = (fs::temp_directory_path() / "kvferry-home-XXXXXX").string();
    REQUIRE(mkdtemp(folder.data()) != nullptr);
    unsetenv("KVFERRY_SECRET");
    unsetenv("KVFERRY_SECRET_FILE");
    setenv("XDG_CONFIG_HOME", folder.c_str(), 1);
  }
  ~BareHome() { fs::remove_all(folder); }

  [[nodiscard]] std::string file_with(const std::string& text) const {
    std::ofstream(folder + "/given") << text;
    return folder + "/given";
  }

  std::string folder;
};

TEST_CASE("a dtype is known by each of its usual spellings") {
  for (const char* name : {"bf16", "BF16", "bfloat16", "torch.bfloat16", " Torch.BFloat16\r\n"}) {
    CHECK(parse_dtype(name) == DType::bfloat16);
  }
  CHECK(parse_dtype("fp16") == DType::float16);
  CHECK(parse_dtype("F8_E4M3") == DType::float8_e4m3fn);
  CHECK(size_of(parse_dtype("float")) == 4);
  for (const char* name : {"", "torch.", "fp8"}) {
    CHECK(mentions(thrown_by([&] { parse_dtype(name); }).reason, "unknown dtype"));
  }
}

TEST_CASE("statuses and transports survive their names") {
  for (int number = 0; number <= static_cast<int>(Status::invalid_argument); ++number) {
    CHECK(parse_status(to_string(static_cast<Status>(number))) == static_cast<Status>(number));
  }
  CHECK(parse_transport("TCP") == Transport::tcp);
  CHECK(mentions(thrown_by([] { parse_transport("udp"); }).reason, "'udp'"));
}

TEST_CASE("a peer's text cannot break a line or drive a terminal") {
  CHECK(printable("a\nb\x1b[2J\xC2\x9B caf\xC3\xA9") == "a\\x0ab\\x1b[2J\\u009b caf\xC3\xA9");
}

TEST_CASE("addresses") {
  CHECK(parse_address(" node-1:8998\n") == Address{"node-1", 8998});
  CHECK(parse_address("[::1]:80").text() == "[::1]:80");
  CHECK(parse_address("::1", 7) == Address{"::1", 7});
  CHECK(parse_address("[fd00::2]", 7) == Address{"fd00::2", 7});
  for (const char* text : {"", "host", ":80", "host:", "host:65536", "host:-1", "a b:1", "::1:80"}) {
    CHECK(thrown_by([&] { parse_address(text); }).status == Status::invalid_argument);
  }
}

TEST_CASE("a wildcard is never advertised") {
  CHECK(advertised_address({"0.0.0.0", 5}, "").host != "0.0.0.0");
  CHECK(advertised_address({"0.0.0.0", 5}, "node") == Address{"node", 5});
  CHECK(advertised_address({"127.0.0.1", 5}, "node:6") == Address{"node", 6});
  CHECK(mentions(thrown_by([] { advertised_address({"::", 5}, "0.0.0.0"); }).reason, "wildcard"));
}

TEST_CASE_METHOD(BareHome, "the first use makes a private secret, which later uses share") {
  const std::string proof = Secret("").prove("text");
  CHECK(Secret("").verify("text", proof));
  CHECK_FALSE(Secret("").verify("other text", proof));
  CHECK_FALSE(Secret("another").verify("text", proof));
  CHECK(fs::status(folder + "/kvferry/secret").permissions() ==
        (fs::perms::owner_read | fs::perms::owner_write));
  CHECK(std::distance(fs::directory_iterator(folder + "/kvferry"), {}) == 1);
}

TEST_CASE_METHOD(BareHome, "a secret is the same from a variable and from a file, however it was saved") {
  const std::string proof = Secret("swordfish").prove("text");
  setenv("KVFERRY_SECRET_FILE", file_with("\xEF\xBB\xBFswordfish\r\n").c_str(), 1);
  CHECK(Secret("").prove("text") == proof);
  setenv("KVFERRY_SECRET_FILE", "/nowhere", 1);
  setenv("KVFERRY_SECRET", "swordfish\n", 1);
  CHECK(Secret("").prove("text") == proof);
}

TEST_CASE_METHOD(BareHome, "a secret that cannot be read or made names both variables") {
  SECTION("empty") { setenv("KVFERRY_SECRET_FILE", file_with("\n").c_str(), 1); }
  SECTION("missing") { setenv("KVFERRY_SECRET_FILE", (folder + "/missing").c_str(), 1); }
  SECTION("no folder") { setenv("XDG_CONFIG_HOME", file_with("a file").c_str(), 1); }
  const Outcome outcome = thrown_by([] { return Secret(""); });
  CHECK(mentions(outcome.reason, "KVFERRY_SECRET,"));
  CHECK(mentions(outcome.reason, "KVFERRY_SECRET_FILE"));
}

TEST_CASE("a missing library or symbol is named") {
  CHECK(mentions(thrown_by([] { return Library("libnothing.so.7"); }).reason, "libnothing.so.7"));
  void (*function)() = nullptr;
  CHECK(mentions(thrown_by([&] { Library("libc.so.6").bind(function, "no_such_call"); }).reason,
                 "no_such_call"));
}

TEST_CASE("a forked child does not keep a descriptor open") {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  const Descriptor reading(ends[0], "make a pipe");
  Descriptor writing(ends[1], "make a pipe");
  const pid_t child = fork();
  if (child == 0) _exit(pause());
  writing = {};
  char byte = 0;
  CHECK(read(reading.get(), &byte, 1) == 0);
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

}  // namespace
}  // namespace kvferry::test
