// Help, usage, the demo and the benchmarks.
#include <csignal>

#include "kvferry/engine.hpp"
#include "tools/checks.hpp"

namespace kvferry::test {
namespace {

using Json = std::map<std::string, std::string>;

Json verified_report(const Arguments& arguments) {
  Json report = succeeded(run(joined(arguments, {"--json"}))).json();
  CHECK(report["/verified"] == "true");
  return report;
}

double number(const Json& report, const std::string& key) { return std::stod(report.at("/" + key)); }

bool has_ended(pid_t pid) {
  const std::string status = read_file(fmt::format("/proc/{}/status", pid));
  return status.empty() || mentions(status, "(zombie)");
}

}  // namespace

TEST_CASE("every command has help") {
  const auto [command, part] = GENERATE(table<Arguments, std::string>({
      {Arguments{}, "Exit status"},
      {{"bootstrap"}, "127.0.0.1:8998"},
      {{"token"}, "Bearer"},
      {{"send"}, "--gid-index"},
      {{"receive"}, "--deepstack-levels"},
      {{"demo"}, "embeddings"},
      {{"demo", "embeddings"}, "--input"},
      {{"demo", "kv"}, "--prefill-pp"},
      {{"bench"}, "rooms"},
      {{"bench", "kv"}, "--workload"},
      {{"bench", "fanout"}, "--nccl"},
      {{"bench", "write"}, "--piece-size"},
      {{"bench", "rooms"}, "--in-flight"},
  }));
  const std::string help = succeeded(run(joined(command, {"--help"}))).out;
  CHECK(mentions(help, part));
  CHECK_FALSE(mentions(help, "encode-rank"));
  CHECK_FALSE(mentions(help, "decode-rank"));
}

TEST_CASE("the version is the library's") {
  CHECK(succeeded(run({"--version"})).out == fmt::format("kvferry {}\n", version()));
}

TEST_CASE("bad usage exits with 2 and names the cause") {
  const auto [arguments, cause] = GENERATE(table<Arguments, std::string>({
      {Arguments{}, "subcommand"},
      {{"bench"}, "subcommand"},
      {{"sned"}, "sned"},
      {{"send"}, "--bootstrap"},
      {{"send", "--bootstarp", "x"}, "--bootstarp"},
      {{"demo", "embeddings", "--tp", "0"}, "--tp"},
      {{"demo", "embeddings", "--tp", "1", "--tp", "2"}, "--tp"},
      {{"demo", "embeddings", "--input", KVFERRY_EXAMPLE, "--rows", "2"}, "exclude"},
      {{"demo", "embeddings", "--rows", "4294967296", "--hidden", "16777216", "--items", "4096"}, "memory"},
      {{"demo", "kv", "--decode-tp", "3"}, "one must divide the other"},
      {{"demo", "kv", "--layers", "2", "--prefill-pp", "3"}, "a layer for each stage"},
      {{"demo", "kv", "--tokens", "0"}, "--tokens"},
      {{"demo", "kv", "--device", "cuda", "--nccl"}, "--mla"},
      {{"demo", "embeddings", "--nccl"}, "--device cuda"},
      {{"bench", "fanout", "--pages", "0"}, "--pages"},
      {{"bench", "kv", "--workload", "405b"}, "70b-tp4-tp8"},
      {{"bench", "write", "--pieces", "0"}, "--pieces"},
      {{"bench", "write", "--piece-size", "-1"}, "--piece-size"},
      {{"bench", "write", "--pieces", "2", "--piece-size", "9223372036854775808"}, "memory"},
      {{"bench", "write", "--memory", "gpu"}, "gpu"},
      {{"bench", "write", "--transport", "verbs", "--baseline"}, "--baseline"},
      {{"bench", "rooms", "--serve", "--peer", "127.0.0.1"}, "exclude"},
  }));
  const Result result = run(arguments);
  check_failure(result, 2, cause);
  CHECK(result.out.empty());
}

TEST_CASE("the demo shows who got which rows", "[transports]") {
  const Arguments transport = over(EACH_TRANSPORT());
  Json report = verified_report(
      joined({"demo", "embeddings", "--rows", "7", "--hidden", "9", "--items", "3", "--tp", "2"}, transport));
  CHECK(report["/transport"] == transport[1]);
  CHECK(number(report, "bytes") == 3 * 7 * 9 * 2);
  CHECK(number(report, "whole_ranks") == 2);
  CHECK(report["/shards/5/item"] == "2");
  CHECK(report["/shards/5/rank"] == "1");
  CHECK(report["/shards/5/row_start"] == "4");
  CHECK(report["/shards/5/row_count"] == "3");
}

TEST_CASE("the demo sends a file") {
  const std::string table = succeeded(run({"demo", "embeddings", "--input", KVFERRY_EXAMPLE})).out;
  for (const char* part : {"first row", "129", "192.8 KiB", "shm", "yes"}) CHECK(mentions(table, part));

  const Scratch scratch;
  const std::string header = R"({"deepstack":{"dtype":"U8","shape":[2,6],"data_offsets":[0,12]},
                                 "embeddings":{"dtype":"U8","shape":[2,3],"data_offsets":[12,18]}})";
  const std::string file = scratch.write("deep", safetensors(header, random_bytes(18)));
  Json report = verified_report({"demo", "embeddings", "--input", file, "--tp", "3", "--items", "2"});
  CHECK(number(report, "bytes") == 2 * 18);
  CHECK(report["/shards/2/row_count"] == "0");
}

TEST_CASE("the KV demo reslices between TP and PP sizes", "[transports]") {
  const Arguments transport = over(EACH_TRANSPORT());
  Json report = verified_report(joined({"demo", "kv", "--prefill-tp", "1", "--prefill-pp", "2", "--decode-tp",
                                        "2", "--layers", "3", "--kv-heads", "4", "--tokens", "37"},
                                       transport));
  CHECK(report["/transport"] == transport[1]);
  CHECK(number(report, "bytes") == 3 * 2 * 37 * 4 * 256);
  CHECK(report["/ranks/3/role"] == "decode");
  CHECK(report["/ranks/3/first_head"] == "2");
}

TEST_CASE("the KV demo sends MLA's latents once, and fans them out to every decode rank") {
  const Json report = verified_report({"demo", "kv", "--mla", "--prefill-tp", "2", "--prefill-pp", "1",
                                       "--decode-tp", "3", "--layers", "2", "--tokens", "70"});
  const double once = 2 * 70 * 576 * 2;
  CHECK(number(report, "bytes") == once);
  CHECK(number(report, "fanout_bytes") == 2 * once);
  CHECK(number(report, "ranks/0/bytes") + number(report, "ranks/1/bytes") ==
        once + 3 * number(report, "aux_bytes"));
}

TEST_CASE("bench fanout reports checked pages beside a write of them") {
  Json report = verified_report({"bench", "fanout", "--pages", "2"});
  CHECK(report["/baseline_method"] == "one-sided write");
  CHECK(number(report, "pieces") == 128);
  CHECK(number(report, "piece_size") == 32768);
  CHECK(number(report, "ratio") > 0);
}

TEST_CASE("the KV workloads have their models' pieces") {
  const Json report = succeeded(run({"bench", "kv", "--list", "--json"})).json();
  const std::vector<std::pair<double, double>> pieces = {{32768, 32768}, {16384, 65536}, {81920, 4096},
                                                         {40960, 8192},  {524288, 256},  {1310720, 256},
                                                         {40960, 8192},  {7808, 73728}};
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    CHECK(number(report, fmt::format("workloads/{}/pieces", i)) == pieces[i].first);
    CHECK(number(report, fmt::format("workloads/{}/piece_size", i)) == pieces[i].second);
  }
}

TEST_CASE("bench kv reports checked pages", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  const Json report =
      verified_report(joined({"bench", "kv", "--workload", "8B-TP1-TP8", "--tokens", "40"}, over(transport)));
  CHECK(number(report, "workloads/0/bytes") == 40 * 32 * 2 * 256);
  CHECK(number(report, "workloads/0/ratio") == number(report, "workloads/0/contiguous_median_seconds") /
                                                   number(report, "workloads/0/median_seconds"));
  CHECK(report.contains("/workloads/0/doorbells_per_transfer") == (transport == Transport::verbs));
}

TEST_CASE("a child dies with its parent, and its death ends the parent") {
  Process bench({"bench", "rooms", "--rows", "1"});
  std::vector<pid_t> children;
  REQUIRE(eventually([&] { return !(children = bench.children()).empty(); }));
  REQUIRE(eventually(
      [&] { return mentions(read_file(fmt::format("/proc/{}/cmdline", children[0])), "--serve"); }));
  SECTION("the parent is killed") {
    kill(children[0], SIGSTOP);  // So that it cannot notice by itself.
    bench.signal(SIGKILL);
    CHECK(eventually([&] { return has_ended(children[0]); }));
  }
  SECTION("the child is killed") {
    kill(children[0], SIGKILL);
    CHECK(bench.wait().status == 1);
  }
}

TEST_CASE("bench write reports a checked median", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  const bool verbs = transport == Transport::verbs;
  Arguments arguments =
      joined({"bench", "write", "--pieces", "100", "--piece-size", "3001"}, over(transport));
  if (!verbs) arguments.emplace_back("--baseline");
  Json report = verified_report(arguments);
  CHECK(report["/transport"] == to_string(transport));
  CHECK(number(report, "bytes") == 100 * 3001);
  CHECK(number(report, "pool_bytes") == 256 << 20);
  CHECK(number(report, "median_seconds") > 0);
  CHECK(report.contains("/target_engine_peak_bytes"));
  if (verbs) {
    CHECK(number(report, "work_requests_per_batch") >= 1);
  } else {
    CHECK(number(report, "ratio") ==
          number(report, "baseline_median_seconds") / number(report, "median_seconds"));
  }
}

TEST_CASE("bench rooms reports checked handoffs", "[transports]") {
  const Arguments transport = over(EACH_TRANSPORT());
  Json report = verified_report(
      joined({"bench", "rooms", "--rows", "3", "--hidden", "5", "--in-flight", "4", "--memory", "allocated"},
             transport));
  CHECK(report["/transport"] == transport[1]);
  CHECK(number(report, "bytes") == 3 * 5 * 2);
  CHECK(number(report, "ratio") == number(report, "median_seconds") / number(report, "write_median_seconds"));
  CHECK(number(report, "cold_median_seconds") > 0);
  CHECK(number(report, "rooms_per_second") > 0);
}

TEST_CASE("a benchmark's two sides can be started by hand") {
  Process far({"bench", "write", "--serve"});
  SECTION("the same benchmark") {
    Json report = verified_report({"bench", "write", "--peer", far.first_line(), "--piece-size", "4KiB",
                                   "--memory", "allocated", "--idle"});
    CHECK(number(report, "target_idle_cpu_percent") >= 0);
    succeeded(far.wait());
  }
  SECTION("different ones") {
    check_failure(run({"bench", "rooms", "--rows", "1", "--peer", far.first_line()}), 1, "bench write");
    check_failure(far.wait(), 1, "bench rooms");
  }
}

TEST_CASE("a benchmark ends at its timeout") {
  check_failure(run({"bench", "rooms", "--serve", "--timeout", "0.1"}), 1, "waiting for a --peer");
  check_failure(run({"bench", "rooms", "--rows", "1", "--timeout", "0.3"}), 1, "timed_out");
}

}  // namespace kvferry::test
