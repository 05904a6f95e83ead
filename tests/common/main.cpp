#if CATCH_MAJOR >= 3
#include <catch2/catch_session.hpp>
#else
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>
#endif

#include <cstdlib>

int main(int argc, char** argv) {
  setenv("KVFERRY_SECRET", "the tests' own secret", 1);  // So that no test makes or reads the user's.
  return Catch::Session().run(argc, argv);
}
