// The command with GPU memory, on the driver double.
#include "tools/checks.hpp"

namespace kvferry::test {

TEST_CASE("both demos move GPU memory, pulled or staged") {
  const Arguments demo = GENERATE(
      Arguments{"demo", "embeddings", "--input", KVFERRY_EXAMPLE, "--tp", "3"},
      Arguments{"demo", "kv", "--layers", "3", "--tokens", "70", "--prefill-tp", "1", "--decode-tp", "2"});
  const Transport transport = GENERATE(Transport::automatic, Transport::tcp);
  CAPTURE(demo, transport);
  auto report = succeeded(run(joined(joined(demo, over(transport)), {"--device", "cuda", "--json"}))).json();
  CHECK(report["/verified"] == "true");
  CHECK(report["/device"] == "cuda");
  CHECK(report["/transport"] == (transport == Transport::tcp ? "tcp" : "cuda"));
}

TEST_CASE("the demos and bench fanout fan out by NCCL") {
  const Arguments command =
      GENERATE(Arguments{"demo", "embeddings", "--input", KVFERRY_EXAMPLE, "--tp", "3"},
               Arguments{"demo", "kv", "--mla", "--layers", "2", "--tokens", "200", "--decode-tp", "2"},
               Arguments{"bench", "fanout", "--pages", "1"});
  CAPTURE(command);
  const Result result = run(joined(command, {"--device", "cuda", "--nccl", "--json"}));
  if (mentions(result.err, "nccl.h")) {
    WARN("skipped: this build has no NCCL");
    return;
  }
  auto report = succeeded(result).json();
  CHECK(report["/verified"] == "true");
  CHECK(report["/fanout"] == "nccl");
}

TEST_CASE("bench write shows a staged write beside PCIe and the link") {
  auto report = succeeded(run({"bench", "write", "--device", "cuda", "--transport", "shm", "--pieces", "64",
                               "--piece-size", "4KiB", "--json"}))
                    .json();
  CHECK(report["/verified"] == "true");
  CHECK(report["/gpu_transport"] == "shm");
  const double limit =
      std::min(std::stod(report["/bus_bytes_per_second"]), std::stod(report["/link_bytes_per_second"]));
  CHECK(std::abs(std::stod(report["/ratio"]) * limit / std::stod(report["/bytes_per_second"]) - 1) < 1e-6);
}

TEST_CASE("bench gpu checks every shape") {
  auto report = succeeded(run({"bench", "gpu", "--size", "1MiB", "--json"})).json();
  CHECK(report["/verified"] == "true");
  CHECK(report["/shapes/4/pieces"] == "256 B pages");
  CHECK(std::stod(report["/shapes/4/gather_ratio"]) > 0);
}

TEST_CASE("bad GPU flags are refused") {
  check_failure(run({"demo", "kv", "--device", "tpu"}), 2, "cpu or cuda");
  check_failure(run({"bench", "write", "--device", "cuda", "--baseline"}), 2, "--baseline");
  check_failure(run({"bench", "gpu", "--size", "1000"}), 2, "multiple");
  check_failure(run({"bench", "gpu", "--size", "1MiB", "--gpu", "7"}), 1, "no GPU 7");
}

}  // namespace kvferry::test
