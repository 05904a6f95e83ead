#include "kit/safetensors.hpp"

#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>

#include "kit/item.hpp"
#include "tools/checks.hpp"

namespace kvferry::test {
namespace {

using namespace tools;
namespace fs = std::filesystem;

std::string entry(const std::string& name, const std::string& dtype, const std::string& shape,
                  const std::string& offsets) {
  return fmt::format(R"("{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}})", name, dtype, shape,
                     offsets);
}

std::string file_of(const std::string& entries, std::size_t data_bytes) {
  return safetensors("{" + entries + "}", random_bytes(data_bytes));
}

std::string read_from(const ItemFile& file, std::uint64_t offset, std::size_t size) {
  std::string bytes(size, '\0');
  file.read(offset, std::as_writable_bytes(std::span(bytes)));
  return bytes;
}

void check_refused(const std::string& content, const std::string& cause) {
  const Scratch scratch;
  const std::string path = scratch.write("bad", content);
  const Outcome thrown = thrown_by([&] { ItemFile{path}; });
  check_refusal(thrown, cause);
  CHECK(mentions(thrown.reason, path));
  CHECK(thrown.reason.size() < 1000);
}

const std::string two_rows = entry("embeddings", "F16", "2,3", "0,12");

}  // namespace

TEST_CASE("a file is read as models and tools save it") {
  const std::string header =
      GENERATE("{" + two_rows + "}", "{" + two_rows + "}    ", "\xEF\xBB\xBF{\r\n" + two_rows + "\r\n}",
               R"({"__metadata__":{"format":"pt"},)" + two_rows + "}",
               "{" + entry("embeddings", "F16", "1,2,3", "0,12") + "}",
               "{" + entry("embeddings", "torch.float16", "2,3", "0,12") + "}",
               "{" + entry("mask", "BOOL", "0", "12,12") + "," + two_rows + "}");
  CAPTURE(header);
  const Scratch scratch;
  const ItemFile file(scratch.write("item", safetensors(header, "abcdefghijkl")));
  CHECK(file.layout().shape.rows == 2);
  CHECK(file.layout().shape.hidden == 3);
  CHECK(file.layout().shape.dtype == DType::float16);
  CHECK(file.layout().levels == 0);
  CHECK(read_from(file, 0, 12) == "abcdefghijkl");
}

TEST_CASE("deepstack rows follow the embedding, wherever the file has them") {
  const Scratch scratch;
  const std::string header =
      "{" + entry("deepstack", "U8", "2,6", "0,12") + "," + entry("embeddings", "U8", "2,2", "12,16") + "}";
  const ItemFile file(scratch.write("item", safetensors(header, "abcdefghijklWXYZ")));
  CHECK(file.layout().levels == 3);
  CHECK(read_from(file, 0, 16) == "WXYZabcdefghijkl");
  CHECK(read_from(file, 1, 2) == "XY");
  CHECK(read_from(file, 10, 6) == "ghijkl");
}

TEST_CASE("a file cut short anywhere is refused") {
  const std::string whole = file_of(two_rows, 12);
  for (std::size_t size = 0; size < whole.size(); ++size) {
    check_refused(whole.substr(0, size), size <= 8 ? "too few" : "truncated");
  }
  check_refused(whole + "\n", "too long");
}

TEST_CASE("a bad header is refused") {
  check_refused("version https://git-lfs.example/spec/v1\n", "not a safetensors file");
  check_refused(std::string(8, '\xFF') + "{}", "not a safetensors file");
  check_refused(safetensors(std::string(SafetensorsReader::max_header_bytes + 1, ' '), ""), "the limit is");
  check_refused(safetensors(std::string(100'000, '['), ""), "nests deeper");
  check_refused(safetensors("{\"embeddings\":", ""), "not JSON");
  check_refused(safetensors("{\"\xFF\":1}", ""), "not JSON");
  check_refused(safetensors("[]", ""), "not a JSON object");
  check_refused(file_of(two_rows + "," + two_rows, 12), "twice");
  check_refused(file_of(R"("embeddings":7)", 0), "needs a dtype");
  for (const char* shape : {"-2,3", "2.0,3", "\"2\",3", "18446744073709551616,3"}) {
    check_refused(file_of(entry("embeddings", "F16", shape, "0,12"), 12), "needs a shape");
  }
  for (const char* offsets : {"12,0", "0", "0,6,12", "-1,11"}) {
    check_refused(file_of(entry("embeddings", "F16", "2,3", offsets), 12), "needs data_offsets");
  }
  check_refused(file_of(entry("embeddings", "F16", "2,3", "4,16"), 16), "gap");
  check_refused(file_of(two_rows + "," + entry("other", "U8", "8", "8,16"), 16), "overlap");
}

TEST_CASE("a bad tensor is refused") {
  check_refused(file_of("", 0), "no tensor 'embeddings'; it has none");
  check_refused(
      file_of(entry("hidden_states", "U8", "1", "0,1") + "," + entry("pooled", "U8", "1", "1,2"), 2),
      "it has 'hidden_states', 'pooled'");
  check_refused(file_of(entry("embeddings", "BOOL", "4,3", "0,12"), 12), "unknown dtype 'BOOL'");
  check_refused(file_of(entry("embeddings", "F32", "2,3", "0,12"), 12), "takes 24");
  // The product wraps around to exactly the 12 bytes that are there.
  check_refused(file_of(entry("embeddings", "U8", "4611686018427387907,4", "0,12"), 12), "more than 2^64");
  check_refused(file_of(entry("embeddings", "U8", "12", "0,12"), 12), "shape [12]");
  check_refused(file_of(entry("embeddings", "U8", "2,2,3", "0,12"), 12), "shape [2, 2, 3]");
  check_refused(file_of(entry("embeddings", "U8", "0,3", "0,0"), 0), "not empty");
  check_refused(file_of(two_rows + "," + entry("deepstack", "F16", "1,6", "12,24"), 24), "has 1 rows");
  check_refused(file_of(two_rows + "," + entry("deepstack", "BF16", "2,3", "12,24"), 24), "dtype bfloat16");
  check_refused(file_of(two_rows + "," + entry("deepstack", "F16", "2,4", "12,28"), 28), "width 4");
}

TEST_CASE("only regular files are read or replaced") {
  const Scratch scratch;
  REQUIRE(mkfifo(scratch.path("pipe").c_str(), 0600) == 0);
  for (const std::string& path : {scratch.path("pipe"), scratch.path("")}) {
    check_refusal(thrown_by([&] { SafetensorsReader{path}; }), "regular file");
    check_refusal(thrown_by([&] { SafetensorsWriter{path}; }), "regular file");
  }
  check_refusal(thrown_by([] { SafetensorsWriter{""}; }), "regular file");
  check_refusal(thrown_by([&] { SafetensorsReader{scratch.path("absent")}; }), "No such file");
  check_refusal(thrown_by([&] { SafetensorsWriter{scratch.path("absent/out")}; }), "No such file");
  check_refusal(thrown_by([&] { SafetensorsWriter{scratch.path(std::string(300, 'n'))}; }), "too long");
}

TEST_CASE("a written file has the Python package's layout") {
  const Scratch scratch;
  const SafetensorsWriter writer(scratch.path("out"));
  CHECK(scratch.names().empty());
  writer.write({{"embeddings", {DType::bfloat16, {1, 2}, std::as_bytes(std::span("abcd", 4))}},
                {"deepstack", {DType::bfloat16, {0, 4}, {}}}});
  const std::string header =
      "{" + entry("deepstack", "BF16", "0,4", "0,0") + "," + entry("embeddings", "BF16", "1,2", "0,4") + "}";
  CHECK(read_file(scratch.path("out")) == safetensors(fmt::format("{:136}", header), "abcd"));
  CHECK(scratch.names() == Arguments{"out"});
}

TEST_CASE("a file is replaced whole or not at all") {
  const Scratch scratch;
  const std::string path = scratch.write("out", "old");
  fs::permissions(path, fs::perms::owner_read | fs::perms::owner_write);
  fs::create_symlink("out", scratch.path("link"));
  const SafetensorsWriter writer(scratch.path("link"));
  const std::string data = random_bytes(4096);
  const auto write = [&] {
    writer.write({{"embeddings", {DType::uint8, {1, 4096}, std::as_bytes(std::span(data))}}});
  };

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit tight{1000, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tight);
  const Outcome cut_short = thrown_by(write);
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  CHECK(cut_short.status == Status::failed);
  CHECK(read_file(path) == "old");
  CHECK(scratch.names() == Arguments{"link", "out"});

  write();
  CHECK(data_in(read_file(path)) == data);
  CHECK(fs::is_symlink(scratch.path("link")));
  CHECK(fs::status(path).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
}

}  // namespace kvferry::test
