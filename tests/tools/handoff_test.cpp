// `bootstrap`, `token`, `send` and `receive`, as a user runs them.
#include <netinet/in.h>
#include <sys/socket.h>

#include <csignal>
#include <deque>

#include "kit/safetensors.hpp"
#include "kit/system.hpp"
#include "kvferry/kvferry.hpp"
#include "tools/checks.hpp"

namespace kvferry::test {
namespace {

constexpr std::size_t example_row_bytes = 384 * 2;
const Arguments example_shape = {"--rows", "257", "--hidden", "384", "--dtype", "bf16"};
const Arguments small_shape = {"--rows", "2", "--hidden", "4", "--dtype", "torch.float32"};

Arguments rank_of(std::size_t rank, std::size_t size) {
  return {"--tp-size", std::to_string(size), "--tp-rank", std::to_string(rank)};
}

struct Handoff {
  [[nodiscard]] Arguments send(const std::string& file, const Arguments& more = {}) const {
    return joined(joined({"send", "--bootstrap", url, "--room", room, file}, transport), more);
  }

  [[nodiscard]] Arguments receive(const std::string& out, const Arguments& more) const {
    const Arguments fixed = {"receive", "--bootstrap", url, "--room", room, "--out", outputs.path(out)};
    return joined(joined(fixed, transport), more);
  }

  [[nodiscard]] std::string received(const std::string& out) const {
    return data_in(read_file(outputs.path(out)));
  }

  [[nodiscard]] std::vector<std::uint64_t> shape(const std::string& out, const std::string& tensor) const {
    return tools::SafetensorsReader(outputs.path(out)).tensor(tensor).shape;
  }

  // Two rows of four float32, with three levels of deepstack.
  [[nodiscard]] std::string deepstack_file() const {
    return inputs.write("deep",
                        safetensors(R"({"embeddings":{"dtype":"F32","shape":[2,4],"data_offsets":[0,32]},
                                                "deepstack":{"dtype":"F32","shape":[2,12],"data_offsets":[32,128]}})",
                                    rows + deepstack));
  }

  Scratch inputs;
  Scratch outputs;
  Process server{{"bootstrap", "--listen", "127.0.0.1:0"}};
  std::string url = server.first_line();
  std::string room = "18446744073709551615";
  Arguments transport;
  std::string rows = random_bytes(32, 1);
  std::string deepstack = random_bytes(96, 2);
};

// The first of two ranks, in this process. A `send` to it stays open, as the second never asks.
struct LoneRank {
  LoneRank(const std::string& url, RoomId room) {
    const EmbeddingItem item{0, url, room, 257};
    receiver.stage(0, {&item, 1});
  }

  bool has_failed() { return receiver.poll().codes.at(0) == Poll::failed; }

  Outcome outcome() {
    for (;;) {
      const Settled settled = receiver.settle(receiver.poll());
      if (!settled.ended.empty()) return settled.ended.front().outcome;
      REQUIRE(receiver.wait(patience));
    }
  }

  void check_told(const std::string& cause) {
    const Outcome told = outcome();
    CAPTURE(told);
    CHECK(mentions(told.reason, cause));
  }

  Engine engine;
  Region pool = engine.allocate(257 * example_row_bytes);
  EmbeddingReceiver receiver{engine, {.pool = {pool, pool.size()}, .hidden = 384, .tp_size = 2}};
};

std::string put_route(const std::string& url, const std::string& token) {
  const std::string body =
      R"({"role":"Prefill","world_size":1,"dp_size":1,"rank_ip":"127.0.0.1","rank_port":9,"engine_rank":0})";
  const std::string request = fmt::format(
      "PUT /route HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {}\r\nContent-Length: {}\r\n\r\n{}",
      token, body.size(), body);
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  address.sin_port = htons(static_cast<std::uint16_t>(std::stoi(url.substr(url.rfind(':') + 1))));
  const tools::Handle connection(socket(AF_INET, SOCK_STREAM, 0), "make a socket");
  REQUIRE(connect(connection.get(), reinterpret_cast<sockaddr*>(&address), sizeof address) == 0);
  REQUIRE(write(connection.get(), request.data(), request.size()) == std::ssize(request));
  std::string status(12, ' ');
  REQUIRE(recv(connection.get(), status.data(), status.size(), MSG_WAITALL) == std::ssize(status));
  return status;
}

}  // namespace

TEST_CASE_METHOD(Handoff, "bootstrap prints only its URL, and stops on a signal") {
  CHECK(url.starts_with("http://127.0.0.1:"));
  check_failure(run({"bootstrap", "--listen", url.substr(url.rfind('/') + 1)}), 1, "in use");
  server.signal(GENERATE(SIGINT, SIGTERM));
  CHECK(succeeded(server.wait()).out == url + "\n");
}

TEST_CASE_METHOD(Handoff, "the token lets a client change the server") {
  const std::string token = Process({"token"}).first_line();
  CHECK(put_route(url, token + "0") == "HTTP/1.1 401");
  CHECK(put_route(url, token) == "HTTP/1.1 200");
}

TEST_CASE_METHOD(Handoff, "a vision encoder's output arrives bit for bit", "[transports]") {
  transport = over(EACH_TRANSPORT());
  Process sender(send(KVFERRY_EXAMPLE, {"--json"}));
  auto report = succeeded(run(receive("out", joined(example_shape, {"--json"})))).json();
  CHECK(report["/transport"] == transport[1]);
  CHECK(report["/room"] == room);
  CHECK(succeeded(sender.wait()).json()["/bytes"] == std::to_string(257 * example_row_bytes));
  CHECK((received("out") == data_in(read_file(KVFERRY_EXAMPLE))));
  CHECK(shape("out", "embeddings") == std::vector<std::uint64_t>{257, 384});
  CHECK(outputs.names() == Arguments{"out"});
}

TEST_CASE_METHOD(Handoff, "each rank writes its own shard", "[transports]") {
  transport = over(EACH_TRANSPORT());
  Process first(receive("0", joined(example_shape, rank_of(0, 2))));
  Process second(receive("1", joined(example_shape, rank_of(1, 2))));
  succeeded(run(send(KVFERRY_EXAMPLE)));
  succeeded(first.wait());
  succeeded(second.wait());
  CHECK(shape("0", "embeddings") == std::vector<std::uint64_t>{129, 384});
  CHECK((received("0") + received("1") == data_in(read_file(KVFERRY_EXAMPLE))));
}

TEST_CASE_METHOD(Handoff, "deepstack rows are sharded too, and a rank may get none", "[transports]") {
  transport = over(EACH_TRANSPORT());
  std::deque<Process> ranks;
  ranks.emplace_back(receive("0", joined(small_shape, rank_of(0, 3))));
  ranks.emplace_back(receive("1", joined(joined(small_shape, rank_of(1, 3)), {"--deepstack-levels", "3"})));
  ranks.emplace_back(receive("2", joined(small_shape, rank_of(2, 3))));
  succeeded(run(send(deepstack_file())));
  for (Process& rank : ranks) succeeded(rank.wait());
  CHECK(received("0") == deepstack.substr(0, 48) + rows.substr(0, 16));
  CHECK(received("1") == deepstack.substr(48) + rows.substr(16));
  CHECK(shape("1", "deepstack") == std::vector<std::uint64_t>{1, 12});
  CHECK(shape("2", "embeddings") == std::vector<std::uint64_t>{0, 4});
  CHECK(shape("2", "deepstack") == std::vector<std::uint64_t>{0, 12});
}

TEST_CASE_METHOD(Handoff, "a wrong hidden size fails both sides, and writes no file", "[transports]") {
  transport = over(EACH_TRANSPORT());
  Process sender(send(KVFERRY_EXAMPLE));
  check_failure(run(receive("out", {"--rows", "257", "--hidden", "385", "--dtype", "bf16"})), 1, "hidden");
  check_failure(sender.wait(), 1, "hidden");
  CHECK(outputs.names().empty());
}

TEST_CASE_METHOD(Handoff, "every other mismatch is named too, and the old file stays") {
  const auto [field, flags] = GENERATE(table<std::string, Arguments>({
      {"rows", {"--rows", "3", "--hidden", "4", "--dtype", "f32"}},
      {"dtype", {"--rows", "2", "--hidden", "4", "--dtype", "i32"}},
      {"model", joined(small_shape, {"--model", "another"})},
      {"deepstack", joined(small_shape, {"--deepstack-levels", "0"})},
      {"deepstack", joined(small_shape, {"--deepstack-levels", "4"})},
  }));
  const std::string out = outputs.write("out", "old");
  Process sender(send(deepstack_file()));
  check_failure(run(receive("out", flags)), 1, field);
  check_failure(sender.wait(), 1, field);
  CHECK(read_file(out) == "old");
  CHECK(outputs.names() == Arguments{"out"});
}

TEST_CASE_METHOD(Handoff, "two sends share a server", "[transports]") {
  transport = over(EACH_TRANSPORT());
  room = "0";
  Process first(send(KVFERRY_EXAMPLE));
  room = "1";
  Process second(send(deepstack_file(), {"--model", "m"}));
  succeeded(run(receive("1", joined(small_shape, {"--model", "m"}))));
  room = "0";
  succeeded(run(receive("0", example_shape)));
  succeeded(first.wait());
  succeeded(second.wait());
  CHECK((received("0") == data_in(read_file(KVFERRY_EXAMPLE))));
  CHECK(received("1") == deepstack + rows);
}

TEST_CASE_METHOD(Handoff, "a side that is left alone times out") {
  const Arguments soon = {"--timeout", "0.2"};
  SECTION("send") { check_failure(run(send(KVFERRY_EXAMPLE, soon)), 1, "timed_out"); }
  SECTION("receive") { check_failure(run(receive("out", joined(example_shape, soon))), 1, "timed_out"); }
  CHECK(outputs.names().empty());
}

TEST_CASE_METHOD(Handoff, "at its timeout, send says which rank was missing, also to the others") {
  LoneRank rank(url, std::stoull(room));
  check_failure(run(send(KVFERRY_EXAMPLE, {"--timeout", "3"})), 1, "rank 1");
  rank.check_told("rank 1");
}

TEST_CASE_METHOD(Handoff, "an interrupted send tells its receivers") {
  LoneRank one(url, std::stoull(room));
  LoneRank twin(url, std::stoull(room));
  Process sender(send(KVFERRY_EXAMPLE));
  // Once either is refused as a duplicate, the sender surely knows of the other.
  REQUIRE(eventually([&] { return one.has_failed() || twin.has_failed(); }));
  LoneRank& rank = one.has_failed() ? twin : one;
  sender.signal(GENERATE(SIGINT, SIGTERM));
  check_failure(sender.wait(), 1, "interrupted");
  rank.check_told("interrupted");
}

TEST_CASE_METHOD(Handoff, "an interrupted receive tells its sender") {
  Engine engine;
  EmbeddingSender sender(engine, {.bootstrap = url});
  REQUIRE(sender.begin(std::stoull(room)));
  Process receiver(receive("out", example_shape));
  REQUIRE(eventually([&] { return !engine.links().empty(); }));
  receiver.signal(GENERATE(SIGINT, SIGTERM));
  check_failure(receiver.wait(), 1, "interrupted");
  REQUIRE(sender.wait(patience));
  CHECK(sender.concluded().at(0).outcome.status == Status::cancelled);
  CHECK(outputs.names().empty());
}

TEST_CASE_METHOD(Handoff, "bad input to send and receive is refused before anything is asked") {
  check_failure(run(send(inputs.path("absent"))), 2, "absent");
  check_failure(run(send(inputs.write("cut", read_file(KVFERRY_EXAMPLE).substr(0, 5000)))), 2, "truncated");
  check_failure(run(send(inputs.path("\x1b[2J"))), 2, "\\x1b[2J");
  check_failure(run(send(KVFERRY_EXAMPLE, {"--transport", "udp"})), 2, "udp");
  check_failure(run(send(KVFERRY_EXAMPLE, {"--timeout", "-1"})), 2, "--timeout");
  check_failure(run(send(KVFERRY_EXAMPLE, {"--listen", "127.0.0.1:65536"})), 2, "65535");
  check_failure(run(send(KVFERRY_EXAMPLE, {"--service-level", "16"})), 2, "--service-level");
  check_failure(run(receive("absent/out", example_shape)), 2, "cannot write");
  check_failure(run(receive("out", joined(example_shape, rank_of(2, 2)))), 2, "--tp-rank");
  check_failure(run(receive("out", {"--rows", "2", "--hidden", "4"})), 2, "--dtype");
  check_failure(run(receive("out", {"--rows", "2", "--hidden", "4", "--dtype", "fp4"})), 2, "fp4");
  check_failure(run(receive("out", {"--rows", "-2", "--hidden", "4", "--dtype", "f32"})), 2, "--rows");
  check_failure(run(receive("out", {"--rows", "4000000000", "--hidden", "9999999", "--dtype", "f32"})), 2,
                "memory");
  check_failure(run({"send", "--bootstrap", url, "--room", "-1", KVFERRY_EXAMPLE}), 2, "--room");
  check_failure(run({"send", "--bootstrap", url, "--room", "18446744073709551616", KVFERRY_EXAMPLE}), 2,
                "--room");
  check_failure(run({"send", "--bootstrap", "http://", "--room", "1", KVFERRY_EXAMPLE}), 2, "http://");

  Process sender(send(KVFERRY_EXAMPLE));
  succeeded(run(receive("out", example_shape)));
  succeeded(sender.wait());
}

}  // namespace kvferry::test
