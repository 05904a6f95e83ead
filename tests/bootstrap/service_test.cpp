#include "bootstrap/service.hpp"

#include "common/catch.hpp"
#include "kvferry/bootstrap.hpp"

namespace kvferry::bootstrap {
namespace {

using namespace std::chrono_literals;

struct Recorded final : Exchange {
  void respond(Response given) override { responses.push_back(std::move(given)); }
  void on_hang_up(std::function<void()> action) override { hang_up = std::move(action); }

  std::vector<Response> responses;
  std::function<void()> hang_up;
};

struct Serving {
  std::shared_ptr<Recorded> post(const std::string& path, const std::string& body,
                                 const std::string& authorization = "Bearer " + bootstrap_token()) {
    auto exchange = std::make_shared<Recorded>();
    service.handlers().at(path).at("POST")({{}, authorization, body, "test", now += 1us}, exchange);
    return exchange;
  }

  std::shared_ptr<Recorded> renew(LeaseId lease) {
    return post("/rooms/renew", encode(Renewal{{"s", "a:1"}, lease}));
  }
  LeaseId current_lease() { return decode<News>(renew(no_lease)->responses.at(0).body).lease; }

  Service service{Secret(""), false};
  Time now;
};

TEST_CASE_METHOD(Serving, "long-polls with nothing to say are answered once, after the hold time") {
  const auto first = post("/rooms/find", encode(Search{.id = "r", .rooms = {7}, .wait = true}));
  const LeaseId lease = decode<Answers>(first->responses.at(0).body).lease;
  const auto search = post("/rooms/find", encode(Search{.id = "r", .lease = lease, .wait = true}));
  const auto renewal = renew(current_lease());
  service.tick(now + hold_time - 1ms);
  CHECK(search->responses.empty());
  CHECK(renewal->responses.empty());
  service.tick(now + hold_time);
  service.tick(now + lease_time);
  CHECK(search->responses.size() == 1);
  CHECK(renewal->responses.size() == 1);
}

TEST_CASE_METHOD(Serving, "only the loss of its latest renewal's connection ends a sender's lease") {
  const LeaseId lease = current_lease();
  const auto earlier = renew(lease);
  const auto later = renew(lease);
  CHECK(earlier->responses.at(0).status == 410);
  earlier->hang_up();
  const auto latest = renew(lease);
  CHECK(latest->responses.empty());
  latest->hang_up();
  CHECK(current_lease() != lease);
}

TEST_CASE_METHOD(Serving, "the token's scheme is taken in any letter case, and refusals are counted") {
  const auto status = [&](const std::string& authorization) {
    return post("/rooms/abandon", "{}", authorization)->responses.at(0).status;
  };
  CHECK(status("bearer  " + bootstrap_token()) == 200);
  CHECK(status("Bearer") == 401);
  CHECK(status("Basic " + bootstrap_token()) == 401);
  CHECK(service.refused_writes() == 2);
}

TEST_CASE_METHOD(Serving, "a group's ranks get each other's cards when the last one comes") {
  const auto attend = [&](std::uint32_t size, std::uint32_t rank, const std::string& card) {
    return post("/groups", encode(Attendance{"g", size, rank, card}));
  };
  attend(2, 1, "of an earlier run")->hang_up();
  const auto first = attend(2, 1, "one");
  CHECK(first->responses.empty());
  CHECK(attend(3, 0, "zero")->responses.at(0).status == 409);
  CHECK(attend(2, 1, "another")->responses.at(0).status == 409);
  CHECK(post("/groups", encode(Attendance{"g", 2, 0, "zero"}), "")->responses.at(0).status == 401);
  const auto last = attend(2, 0, "zero");
  for (const auto& rank : {first, last})
    CHECK(decode<Roll>(rank->responses.at(0).body).cards == std::vector<std::string>{"zero", "one"});

  const auto alone = attend(3, 1, "one");
  service.tick(now + hold_time);
  CHECK(decode<Roll>(alone->responses.at(0).body).missing == std::vector<std::uint32_t>{0, 2});
}

}  // namespace
}  // namespace kvferry::bootstrap
