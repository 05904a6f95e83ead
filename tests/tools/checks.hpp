#pragma once

#include "common/catch.hpp"
#include "tools/fixtures.hpp"

namespace kvferry::test {

inline Result succeeded(Result result) {
  INFO(result.err);
  REQUIRE(result.status == 0);
  return result;
}

inline void check_failure(const Result& result, int status, const std::string& cause) {
  CAPTURE(result.err, cause);
  CHECK(result.status == status);
  CHECK(mentions(result.err, cause));
}

inline void check_refusal(const Outcome& thrown, const std::string& cause) {
  CAPTURE(thrown.reason, cause);
  CHECK(thrown.status == Status::invalid_argument);
  CHECK(mentions(thrown.reason, cause));
}

inline Arguments over(Transport transport) { return {"--transport", std::string(to_string(transport))}; }

}  // namespace kvferry::test
