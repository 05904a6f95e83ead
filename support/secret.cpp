#include "support/secret.hpp"

#include <fmt/format.h>
#include <sodium.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <span>
#include <system_error>

#include "kvferry/outcome.hpp"
#include "support/descriptor.hpp"
#include "support/text.hpp"

namespace kvferry {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t max_secret_bytes = 65536;

void start_sodium() {
  static const int result = sodium_init();
  if (result < 0) throw Error(Status::unavailable, "libsodium could not start");
}

const unsigned char* bytes_of(std::string_view text) {
  return reinterpret_cast<const unsigned char*>(text.data());
}

std::string hex(std::span<const unsigned char> bytes) { return fmt::format("{:02x}", fmt::join(bytes, "")); }

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

Error no_secret(std::string_view why) {
  return {
      Status::unavailable,
      fmt::format("{}; put the secret in KVFERRY_SECRET, or in a file that KVFERRY_SECRET_FILE names", why)};
}

std::string read_secret(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(max_secret_bytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  const std::string name = printable(path.string());
  if (!file.is_open() || file.bad()) throw no_secret(fmt::format("cannot read {}: {}", name, errno_text()));
  if (!file.eof()) throw no_secret(fmt::format("{} is longer than {} bytes", name, max_secret_bytes));
  text = trimmed(text.substr(0, static_cast<std::size_t>(file.gcount())));
  if (text.empty()) throw no_secret(fmt::format("{} is empty", name));
  return text;
}

// The file appears whole or not at all, and of several first users exactly one wins.
void make_secret(const fs::path& path) {
  std::error_code ignored;  // The failure shows in mkstemp.
  fs::create_directories(path.parent_path(), ignored);
  std::string draft = path.string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  const std::string text = random_token() + random_token() + "\n";
  const bool made = descriptor >= 0 && write(descriptor, text.data(), text.size()) == std::ssize(text) &&
                    fsync(descriptor) == 0 && (link(draft.c_str(), path.c_str()) == 0 || errno == EEXIST);
  const std::string cause = errno_text();
  if (descriptor >= 0) {
    close(descriptor);
    unlink(draft.c_str());
  }
  if (!made) throw no_secret(fmt::format("cannot make {}: {}", printable(path.string()), cause));
}

std::string find_secret(std::string_view given) {
  if (std::string text = trimmed(given); !text.empty()) return text;
  if (std::string text = trimmed(variable("KVFERRY_SECRET")); !text.empty()) return text;
  if (const std::string file = variable("KVFERRY_SECRET_FILE"); !file.empty()) return read_secret(file);
  fs::path folder = variable("XDG_CONFIG_HOME");
  if (!folder.is_absolute()) folder = fs::path(variable("HOME")) / ".config";
  if (!folder.is_absolute()) throw no_secret("there is no home folder to keep a secret in");
  const fs::path path = folder / "kvferry" / "secret";
  if (access(path.c_str(), F_OK) != 0) make_secret(path);
  return read_secret(path);
}

}  // namespace

Secret::Secret(std::string_view given) {
  start_sodium();
  const std::string text = find_secret(given);
  crypto_hash_sha256(key_.data(), bytes_of(text), text.size());
}

std::string Secret::prove(std::string_view message) const {
  std::array<unsigned char, crypto_auth_hmacsha256_BYTES> proof{};
  crypto_auth_hmacsha256(proof.data(), bytes_of(message), message.size(), key_.data());
  return hex(proof);
}

bool Secret::verify(std::string_view message, std::string_view proof) const {
  const std::string expected = prove(message);
  return proof.size() == expected.size() && sodium_memcmp(proof.data(), expected.data(), proof.size()) == 0;
}

std::string random_token() { return fmt::format("{:016x}{:016x}", random_number(), random_number()); }

std::uint64_t random_number() {
  start_sodium();
  std::uint64_t number = 0;
  randombytes_buf(&number, sizeof number);
  return number;
}

}  // namespace kvferry
