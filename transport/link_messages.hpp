// What two links say to each other.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "transport/staging.hpp"
#include "transport/transfer.hpp"

namespace kvferry::link_messages {

/// The target's word on a write, or its refusal of a read.
struct Answer {
  TransferId transfer = 0;
  Outcome outcome{};
  static auto members(auto& self) { return std::tie(self.transfer, self.outcome); }
};

/// Served by a write in the other direction.
struct Read {
  TransferId transfer = 0;
  Pieces source{};
  static auto members(auto& self) { return std::tie(self.transfer, self.source); }
};

/// An empty list asks for every region.
struct Describe {
  std::uint64_t query = 0;
  std::vector<RegionId> regions{};
  static auto members(auto& self) { return std::tie(self.query, self.regions); }
};

struct Described {
  std::uint64_t query = 0;
  std::vector<RegionFacts> regions{};
  static auto members(auto& self) { return std::tie(self.query, self.regions); }
};

struct RegionGone {
  RegionId region = 0;
};

struct Heartbeat {
  bool wants_reply = false;
  static auto members(auto& self) { return std::tie(self.wants_reply); }
};

/// The sender has pieces to pack.
struct RingWanted {
  static auto members(auto& /*self*/) { return std::tie(); }
};

struct RingOffer {
  bool granted = false;
  RingAddress ring{};
  static auto members(auto& self) { return std::tie(self.granted, self.ring); }
};

/// Every slot has been credited, and no more will be written.
struct RingReturned {
  static auto members(auto& /*self*/) { return std::tie(); }
};

/// There is no ring to serve this Read through.
struct ReadDirectly {
  TransferId transfer = 0;
};

/// The target has answered both halves of a split write, so now its user may hear the mark.
struct HalvesLanded {
  TransferId transfer = 0;
  Mark mark{};
  std::uint64_t bytes = 0;
  static auto members(auto& self) { return std::tie(self.transfer, self.mark, self.bytes); }
};

/// The order crosses the wire.
using Message = std::variant<Answer, Read, Describe, Described, RegionGone, Heartbeat, RingWanted, RingOffer,
                             RingReturned, ReadDirectly, HalvesLanded>;

}  // namespace kvferry::link_messages
