// The binary encoding of the warm path, shared by the room and link protocols. Not installed.
//
// Values are laid down as they are in memory, little-endian. Strings and vectors follow a 32-bit count.
// A struct takes part through `static auto members(auto& self) { return std::tie(self.a, self.b); }`.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <tuple>
#include <type_traits>
#include <variant>
#include <vector>

#include "kvferry/outcome.hpp"
#include "kvferry/pieces.hpp"

namespace kvferry::wire {

static_assert(std::endian::native == std::endian::little);

using Bytes = std::vector<std::byte>;

inline constexpr std::size_t max_reason_bytes = 2048;

/// Without padding, which would leak memory, and valid for every bit pattern that a peer can send.
template <class T>
concept Plain = std::has_unique_object_representations_v<T> && !std::is_same_v<T, bool>;

template <class T>
concept Record = requires(T& record) { T::members(record); };

class Writer {
 public:
  explicit Writer(Bytes& out) : out_(out) {}

  template <class... Ts>
  void operator()(const Ts&... values) {
    (put(values), ...);
  }

 private:
  void put_raw(const void* data, std::size_t size) {
    const std::size_t at = out_.size();
    out_.resize(at + size);
    if (size > 0) std::memcpy(&out_[at], data, size);
  }
  template <class T>
  void put(const T& value) {
    if constexpr (Record<T>) {
      std::apply(*this, T::members(value));
    } else {
      static_assert(Plain<T>);
      put_raw(static_cast<const void*>(&value), sizeof value);
    }
  }
  template <class T>
  void put(const std::vector<T>& values) {
    put(static_cast<std::uint32_t>(values.size()));
    if constexpr (Record<T>) {
      for (const T& value : values) put(value);
    } else {
      static_assert(Plain<T>);
      put_raw(values.data(), values.size() * sizeof(T));
    }
  }
  template <class... Ts>
  void put(const std::variant<Ts...>& value) {
    put(static_cast<std::uint8_t>(value.index()));
    std::visit(*this, value);
  }
  void put(bool value) { put(static_cast<std::uint8_t>(value)); }
  void put(const std::string& text) {
    put(static_cast<std::uint32_t>(text.size()));
    put_raw(text.data(), text.size());
  }
  void put(const Outcome& outcome) { (*this)(outcome.status, outcome.reason.substr(0, max_reason_bytes)); }
  void put(const Pieces& pieces) { (*this)(pieces.groups, pieces.fields, pieces.pages, pieces.spans); }

  Bytes& out_;
};

/// Throws Error for input that ends early. It allocates only for bytes that have really arrived.
class Reader {
 public:
  explicit Reader(std::span<const std::byte> in) : in_(in) {}

  template <class... Ts>
  void operator()(Ts&... values) {
    (get(values), ...);
  }

 private:
  [[noreturn]] static void malformed() { throw Error(Status::mismatch, "the peer sent a malformed message"); }

  void get_raw(void* data, std::size_t size) {
    if (size > in_.size()) malformed();
    if (size > 0) std::memcpy(data, in_.data(), size);
    in_ = in_.subspan(size);
  }
  std::size_t get_count(std::size_t bytes_each) {
    std::uint32_t count = 0;
    get(count);
    if (count > in_.size() / bytes_each) malformed();
    return count;
  }
  template <class T>
  void get(T& value) {
    if constexpr (Record<T>) {
      std::apply([this](auto&... members) { (this->get(members), ...); }, T::members(value));
    } else {
      static_assert(Plain<T>);
      get_raw(static_cast<void*>(&value), sizeof value);
    }
  }
  template <class T>
  void get(std::vector<T>& values) {
    if constexpr (Record<T>) {
      values.clear();
      for (std::size_t left = get_count(1); left > 0; --left) get(values.emplace_back());
    } else {
      static_assert(Plain<T>);
      values.resize(get_count(sizeof(T)));
      get_raw(values.data(), values.size() * sizeof(T));
    }
  }
  template <class... Ts>
  void get(std::variant<Ts...>& value) {
    std::uint8_t index = 0;
    get(index);
    if (index >= sizeof...(Ts)) malformed();
    std::size_t candidate = 0;
    ((candidate++ == index ? get(value.template emplace<Ts>()) : void()), ...);
  }
  void get(bool& value) {
    std::uint8_t byte = 0;
    get(byte);
    value = byte != 0;
  }
  void get(std::string& text) {
    text.resize(get_count(1));
    get_raw(text.data(), text.size());
  }
  void get(Outcome& outcome) {
    (*this)(outcome.status, outcome.reason);
    if (outcome.status > Status::invalid_argument) outcome.status = Status::failed;
    if (outcome.reason.size() > max_reason_bytes) malformed();
  }
  void get(Pieces& pieces) { (*this)(pieces.groups, pieces.fields, pieces.pages, pieces.spans); }

  std::span<const std::byte> in_;
};

template <class... Ts>
Bytes encode(const Ts&... values) {
  Bytes bytes;
  bytes.reserve(256);
  Writer{bytes}(values...);
  return bytes;
}

template <class T>
T decode(std::span<const std::byte> bytes) {
  T value{};
  Reader{bytes}(value);
  return value;
}

}  // namespace kvferry::wire
