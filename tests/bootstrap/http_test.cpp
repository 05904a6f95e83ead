#include "bootstrap/http_server.hpp"
#include "bootstrap/protocol.hpp"
#include "kvferry/bootstrap.hpp"
#include "sockets.hpp"

namespace kvferry::bootstrap {
namespace {

using namespace std::chrono_literals;
using test::mentions;
using test::RawClient;
using test::Reply;

constexpr const char* sizes = "GET /route?engine_rank=-1&target_dp_group=-1";
constexpr const char* no_sizes = R"({"prefill_dp_size":null,"prefill_pp_size":1,"prefill_tp_size":null})";

/// Later fields replace earlier ones.
std::string registration(const std::string& changes = "") {
  return R"({"role":"Prefill","world_size":4,"dp_size":2,"rank_ip":"::1","rank_port":5000,"engine_rank":3)" +
         (changes.empty() ? "" : "," + changes) + "}";
}

struct Served {
  int put(const std::string& changes = "") {
    return client.ask("PUT /route", registration(changes), token).status;
  }

  Reply route(int rank, int group, const std::string& more = "") {
    return client.ask(fmt::format("GET /route?engine_rank={}&target_dp_group={}{}", rank, group, more));
  }

  BootstrapServer server{{.listen = "127.0.0.1:0"}};
  std::string token = bootstrap_token();
  RawClient client{server.port()};
};

TEST_CASE_METHOD(Served, "the server says where it is and that it is well") {
  CHECK(server.url() == fmt::format("http://127.0.0.1:{}", server.port()));
  const Reply health = client.ask("GET /health");
  CHECK(health.status == 200);
  CHECK(health.body == "OK");
  CHECK(client.ask("GET /nothing").status == 404);
  const Reply wrong_method = client.ask("DELETE /route");
  CHECK(wrong_method.status == 405);
  CHECK(mentions(wrong_method.header, "Allow: GET, PUT"));
  client.start("HEAD /health");
  CHECK(mentions(client.header(), "405"));
  CHECK(client.ask("GET /health").header.starts_with("HTTP/1.1 200"));

  const BootstrapServer named({.listen = "127.0.0.1:0", .advertise = "localhost"});
  CHECK(named.url() == fmt::format("http://localhost:{}", named.port()));
  const std::string taken = fmt::format("127.0.0.1:{}", server.port());
  CHECK(mentions(test::thrown_by([&] { BootstrapServer({.listen = taken}); }).reason,
                 "cannot listen on " + taken));
}

TEST_CASE_METHOD(Served, "/route stores a rank under its DP group") {
  CHECK(client.ask(sizes).body == no_sizes);
  CHECK(put(R"("pp_size":3)") == 200);
  CHECK(client.ask(sizes).body == R"({"prefill_dp_size":2,"prefill_pp_size":3,"prefill_tp_size":4})");
  CHECK(route(1, 1).body == R"({"rank_ip":"::1","rank_port":5000})");
  CHECK(route(3, 0).status == 500);

  CHECK(put(R"("rank_port":"6000","engine_rank":"3")") == 200);
  CHECK(route(1, 1).body == R"({"rank_ip":"::1","rank_port":6000})");
  CHECK(put(R"("role":"Decode","engine_rank":0,"world_size":8)") == 200);
  CHECK(route(0, 0).status == 500);
  CHECK(mentions(client.ask(sizes).body, R"("prefill_tp_size":4)"));
}

TEST_CASE_METHOD(Served, "/route keeps nodes apart") {
  CHECK(put(R"("node":"encode 1/é")") == 200);
  CHECK(route(1, 1, "&node=encode+1%2F%C3%A9").status == 200);
  CHECK(route(1, 1, "&node=%FF%").status == 500);
  CHECK(client.ask(sizes).body == no_sizes);
}

TEST_CASE_METHOD(Served, "/route repeats the cache layout, and refuses a rank that disagrees") {
  CHECK(put(R"("cache_layout":"paged")") == 200);
  CHECK(put(R"("cache_layout":"flat","engine_rank":0)") == 500);
  CHECK(route(0, 0).status == 500);
  CHECK(mentions(client.ask(sizes).body, R"("cache_layout":"paged")"));
}

TEST_CASE_METHOD(Served, "/route answers bad input with TokenSpeed's status codes") {
  for (const char* change : {R"("dp_size":0)", R"("dp_size":5)", R"("rank_ip":null)", R"("rank_port":65536)",
                             R"("engine_rank":-1)", R"("engine_rank":1.5)", "oops", "\"node\":\"\xFF\""}) {
    CAPTURE(change);
    CHECK(put(change) == 500);
  }
  CHECK(client.ask(sizes).body == no_sizes);
  CHECK(client.ask("GET /route").status == 400);
  CHECK(client.ask("GET /route?engine_rank=0&target_dp_group=").status == 400);
  CHECK(client.ask("GET /route?engine_rank=x&target_dp_group=0").status == 500);
  CHECK(client.ask("PUT /route", "\xEF\xBB\xBF" + registration() + "\r\n", token).status == 200);
}

TEST_CASE_METHOD(Served, "a write without the token changes nothing") {
  const std::string wrong = GENERATE(std::string(), bootstrap_token("another secret"));
  const std::string rooms = R"({"sender":{"id":"s","address":"a:1"},"claim":[7],
                                "ended":[{"room":7,"status":"failed"}]})";
  for (const Reply& reply :
       {client.ask("PUT /route", registration(), wrong), client.ask("POST /rooms", rooms, wrong),
        client.ask("POST /rooms/renew", rooms, wrong), client.ask("POST /rooms/abandon", rooms, wrong)}) {
    CHECK(reply.status == 401);
    CHECK(mentions(reply.body, "KVFERRY_SECRET_FILE"));
    CHECK_FALSE(mentions(reply.body, token));
  }
  CHECK(client.ask(sizes).body == no_sizes);
  CHECK(mentions(client.ask("POST /rooms/find", R"({"id":"r","rooms":[7]})").body,
                 R"({"ended":[],"found":[])"));
}

TEST_CASE_METHOD(Served, "/rooms answers a long-poll when the claim comes, and a second claim with 409") {
  RawClient receiver(server.port());
  const auto first = receiver.ask("POST /rooms/find", R"({"id":"r","rooms":[18446744073709551615]})");
  receiver.start("POST /rooms/find",
                 encode(Search{.id = "r", .lease = decode<Answers>(first.body).lease, .wait = true}));
  const auto claim = [&](const std::string& host) {
    return client.ask("POST /rooms", encode(Update{{host, host + ":1"}, {UINT64_MAX}}), token);
  };
  CHECK(claim("a").status == 200);
  CHECK(mentions(receiver.reply().body,
                 R"("found":[{"pp_size":1,"room":"18446744073709551615","senders":["a:1"]}])"));
  CHECK(claim("a").status == 200);
  const Reply second = claim("b");
  CHECK(second.status == 409);
  CHECK(mentions(second.body, R"("status":"duplicate")"));
  CHECK(route(0, 0).body == R"({"rank_ip":"a","rank_port":1})");
}

TEST_CASE_METHOD(Served, "/rooms names what is wrong with a request") {
  struct Case {
    std::string body;
    int status;
    std::string cause;
  };
  const std::vector<Case> cases = {
      {"", 400, "not JSON"},
      {"[]", 400, "must be a JSON object"},
      {R"({"rooms":[1]})", 400, "id is missing"},
      {R"({"id":"r","rooms":[-1]})", 400, "rooms must be a whole number"},
      {R"({"id":"r","rooms":[18446744073709551616]})", 400, "rooms must be a whole number"},
      {R"({"id":"r","rooms":[1e999]})", 400, "not JSON"},
      {std::string(100000, '['), 413, "nested"},
      {encode(Search{std::string(max_name_bytes + 1, '[')}), 413, "id is longer"},
      {encode(Search{"r", no_lease, std::vector<RoomId>(max_rooms_per_message + 1)}), 413, "rooms has more"}};
  for (const auto& [body, status, cause] : cases) {
    const Reply reply = client.ask("POST /rooms/find", body);
    CAPTURE(reply.body);
    CHECK(reply.status == status);
    CHECK(mentions(reply.body, cause));
  }
  CHECK(client.ask("POST /rooms/abandon", encode(Endings{{{7}}}), token).status == 400);
}

TEST_CASE_METHOD(Served, "the largest message that a client can make is within the limits") {
  const Ended longest{UINT64_MAX, {Status::failed, std::string(max_reason_bytes, '\1')}};
  const Update update{{"s", "a:1", std::string(max_name_bytes, '\1')},
                      std::vector(max_rooms_per_message, longest.room),
                      std::vector(max_rooms_per_message, longest)};
  CHECK(client.ask("POST /rooms", encode(update), token).status == 200);
}

TEST_CASE_METHOD(Served, "what is too large or not HTTP is refused at once, and the server stays up") {
  const auto [bytes, status] = GENERATE(
      table<std::string, int>({{"PUT /route HTTP/1.1\r\nContent-Length: 4194305\r\n\r\n{", 413},
                               {"PUT /route HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n400001\r\n{", 413},
                               {"GET /health HTTP/1.1\r\nX: " + std::string(100000, 'x'), 431},
                               {"\x16\x03\x01 a TLS hello\r\n\r\n", 400}}));
  client.send(bytes);
  CHECK(client.reply().status == status);
  CHECK(client.closed_by_server());
  CHECK(RawClient(server.port()).ask("GET /health").status == 200);
}

TEST_CASE_METHOD(Served, "a client may wait for 100 Continue, pipeline its requests or speak HTTP/1.0") {
  client.send("POST /rooms/find HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: 10\r\n\r\n");
  CHECK(mentions(client.header(), "100 Continue"));
  client.send("{\"id\":\"r\"}GET /health HTTP/1.0\r\n\r\n");
  CHECK(mentions(client.reply().body, "lease"));
  CHECK(client.reply().body == "OK");
  CHECK(client.closed_by_server());
}

HttpServer bare_server(const HttpLimits& limits) {
  Handlers handlers;
  handlers["/"]["GET"] = [](const Request&, const auto& exchange) { exchange->respond({}); };
  return {{"127.0.0.1", 0}, handlers, [](Time) {}, limits};
}

TEST_CASE("a connection past the limit gets 503, and the others go on") {
  const HttpServer server = bare_server({.connections = 1});
  RawClient first(server.bound().port);
  CHECK(first.ask("GET /").status == 200);
  CHECK(RawClient(server.bound().port).reply().status == 503);
  CHECK(first.ask("GET /").status == 200);
}

TEST_CASE("silent and slow connections are closed") {
  const HttpServer server = bare_server({.slow = 1ms, .idle = 1h});
  RawClient client(server.bound().port);
  client.send(GENERATE(as<std::string>(), "", "GET / HT", "GET / HTTP/1.1\r\nContent-Length: 2\r\n\r\n{"));
  CHECK(client.closed_by_server());
}

TEST_CASE("an idle connection is closed") {
  const HttpServer server = bare_server({.slow = 1h, .idle = 1ms});
  RawClient client(server.bound().port);
  CHECK(client.ask("GET /").status == 200);
  CHECK(client.closed_by_server());
}

}  // namespace
}  // namespace kvferry::bootstrap
