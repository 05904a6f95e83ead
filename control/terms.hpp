// What the plans share: reading a receiver's terms, and refusing those that differ from the sender's.
#pragma once

#include <fmt/core.h>

#include "control/messages.hpp"

namespace kvferry::control {

/// Throws Error, naming the field and both values.
void check_same(std::string_view field, const auto& sender, const auto& receiver) {
  if (sender == receiver) return;
  throw Error(Status::mismatch,
              fmt::format("{} differs: the sender has {} and the receiver {}", field, sender, receiver));
}

inline void check_same_model(const std::string& sender, const std::string& receiver) {
  if (sender != receiver) check_same("model", "'" + sender + "'", "'" + receiver + "'");
}

template <class Terms>
wire::Bytes encode_terms(const Terms& terms) {
  return wire::encode(Terms::cargo, terms);
}

/// Throws Error.
template <class Terms>
Terms decode_terms(const Ask& ask) {
  const auto name = [](Cargo cargo) -> std::string_view {
    return cargo == Cargo::kv ? "KV pages" : "embeddings";
  };
  check_same("the kind of room", name(Terms::cargo), name(wire::decode<Cargo>(ask.terms)));
  return wire::decode<Terms>(std::span(ask.terms).subspan(sizeof(Cargo)));
}

}  // namespace kvferry::control
