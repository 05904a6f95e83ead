#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace kvferry {

/// The key that peers share. It never leaves this object: only proofs made with it do.
class Secret {
 public:
  /// What to tell someone whose peer holds another secret.
  static constexpr std::string_view remedy =
      "give both sides the same secret, in KVFERRY_SECRET or in the file that KVFERRY_SECRET_FILE names";

  /// `given` unless it is empty; else KVFERRY_SECRET, the file that KVFERRY_SECRET_FILE names, or the user's
  /// own file, which is made on first use. Throws Error.
  explicit Secret(std::string_view given);

  /// HMAC-SHA-256 of `message`, in hexadecimal.
  [[nodiscard]] std::string prove(std::string_view message) const;
  /// Compares in constant time.
  [[nodiscard]] bool verify(std::string_view message, std::string_view proof) const;

 private:
  std::array<unsigned char, 32> key_{};
};

/// 128 unpredictable bits, in hexadecimal.
std::string random_token();
std::uint64_t random_number();

}  // namespace kvferry
