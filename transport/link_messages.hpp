// What two links say to each other.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "transport/cuda/messages.hpp"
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
  Whereabouts destination{};
  static auto members(auto& self) { return std::tie(self.transfer, self.source, self.destination); }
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

/// Would the target allow this? It sends Checked, or an Answer that refuses.
struct Check {
  TransferId transfer = 0;
  WindowId window = no_window;
  Pieces pieces{};
  static auto members(auto& self) { return std::tie(self.transfer, self.window, self.pieces); }
};

struct Checked {
  TransferId transfer = 0;
};

/// The target has read the last byte of an unclaimed loan.
struct Pulled {
  TransferId transfer = 0;
};

/// The writer held its source until after that, so the bytes count.
struct StillHeld {
  TransferId transfer = 0;
  TransferId answers = 0;
  Mark mark{};
  std::uint64_t bytes = 0;
  static auto members(auto& self) { return std::tie(self.transfer, self.answers, self.mark, self.bytes); }
};

/// The order crosses the wire.
using Message =
    std::variant<Answer, Read, Describe, Described, RegionGone, Heartbeat, RingWanted, RingOffer,
                 RingReturned, ReadDirectly, HalvesLanded, Check, Checked, Pulled, StillHeld, GpuMessage>;

}  // namespace kvferry::link_messages
