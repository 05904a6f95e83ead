#include "tools/fixtures.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <iterator>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>
#include <stdexcept>

namespace kvferry::test {

namespace fs = std::filesystem;

Scratch::Scratch() {
  std::string name = fs::temp_directory_path() / "kvferry-test-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
  folder_ = name;
}

Scratch::~Scratch() {
  std::error_code ignored;
  fs::remove_all(folder_, ignored);
}

std::string Scratch::write(const std::string& name, const std::string& content) const {
  std::ofstream(path(name), std::ios::binary) << content;
  return path(name);
}

std::vector<std::string> Scratch::names() const {
  std::vector<std::string> found;
  for (const auto& entry : fs::directory_iterator(folder_)) found.push_back(entry.path().filename());
  std::ranges::sort(found);
  return found;
}

std::string read_file(const std::string& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

std::string random_bytes(std::size_t size, std::uint32_t seed) {
  std::mt19937 random(seed);
  std::string bytes(size, '\0');
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

std::string safetensors(const std::string& header, const std::string& data) {
  std::string length;
  for (int shift = 0; shift < 64; shift += 8) length += static_cast<char>(header.size() >> shift);
  return length + header + data;
}

std::string data_in(const std::string& file) {
  std::size_t length = 0;
  for (std::size_t i = 0; i < 8; ++i) length |= std::size_t{static_cast<std::uint8_t>(file.at(i))} << (8 * i);
  return file.substr(8 + length);
}

std::map<std::string, std::string> Result::json() const {
  std::map<std::string, std::string> values;
  const nlohmann::json flat = nlohmann::json::parse(out).flatten();
  for (const auto& entry : flat.items()) {
    values[entry.key()] = entry.value().is_string() ? entry.value().get<std::string>() : entry.value().dump();
  }
  return values;
}

Process::Process(const Arguments& arguments) {
  Arguments words = joined({KVFERRY_COMMAND}, arguments);
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, 1, outputs_.path("out").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&actions, 2, outputs_.path("err").c_str(), O_WRONLY | O_CREAT, 0600);
  const int error = posix_spawn(&pid_, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) throw std::system_error(error, std::generic_category(), words[0]);
}

Process::~Process() {
  if (pid_ == 0) return;
  signal(SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::string Process::first_line() const {
  std::string out;
  if (!eventually([&] { return (out = read_file(outputs_.path("out"))).find('\n') != std::string::npos; })) {
    throw std::runtime_error("the command printed no line: " + read_file(outputs_.path("err")));
  }
  return out.substr(0, out.find('\n'));
}

std::vector<pid_t> Process::children() const {
  std::ifstream list(fmt::format("/proc/{0}/task/{0}/children", pid_));
  return {std::istream_iterator<pid_t>(list), std::istream_iterator<pid_t>()};
}

void Process::signal(int number) const {
  if (pid_ != 0) kill(pid_, number);
}

Result Process::wait() {
  int status = 0;
  waitpid(std::exchange(pid_, 0), &status, 0);
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status), read_file(outputs_.path("out")),
          read_file(outputs_.path("err"))};
}

}  // namespace kvferry::test
