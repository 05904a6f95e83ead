#pragma once

#include <deque>

#include "common/catch.hpp"
#include "engine/ranks.hpp"

namespace kvferry::test {

/// Every rank that a test needs, forked before any of them starts a thread.
struct Cluster {
  Cluster(Transport transport, Where where, std::size_t encoder_count = 1, std::size_t prefill_count = 1)
      : setup{.transport = transport}, server(where), other_server(where) {
    while (encoders.size() < encoder_count) encoders.emplace_back(where);
    while (prefills.size() < prefill_count) ranks.push_back(&prefills.emplace_back(where));
  }

  /// One encode node and one prefill node, of all the ranks.
  void start(bool embedded) {
    server.start(embedded);
    for (std::uint32_t rank = 0; rank < encoders.size(); ++rank)
      encoders[rank].start(setup.rank(rank, encoders.size()), server);
    start_prefills();
  }

  void start_prefills() {
    for (std::uint32_t rank = 0; rank < ranks.size(); ++rank)
      ranks[rank]->start(setup.rank(rank, ranks.size()));
  }

  /// A request of one item, with the room's number.
  void stage(Prefill& rank, RoomId room, std::uint64_t rows) const {
    rank.stage(room, {{room, rows, server.url}});
  }
  void stage(RoomId room, std::uint64_t rows) const {
    for (Prefill* rank : ranks) stage(*rank, room, rows);
  }

  /// Checks that a staged room lands everywhere, with the right bytes, and gives each rank's item.
  std::vector<LandedItem> finish(RoomId room) {
    std::vector<LandedItem> items;
    for (const Outcome& outcome : outcomes(ranks, room)) REQUIRE(outcome == Outcome());
    for (Prefill* rank : ranks) {
      const LandedItem item = items.emplace_back(rank->items().back());
      CHECK(item.room == room);
      CHECK(item.transport == setup.transport);
      CHECK((item.row_count == 0 ? !item.slot : rank->has_rows_of(item)));
    }
    return items;
  }

  /// A whole handoff, which leaves the pools as they were.
  void hand_off(RoomId room, std::uint64_t rows = 3) {
    stage(room, rows);
    for (Encoder& each : encoders) each.begin_and_send(room, rows);
    const std::vector<LandedItem> items = finish(room);
    for (Encoder& each : encoders) CHECK(each.outcome(room) == Outcome());
    for (std::size_t rank = 0; rank < ranks.size(); ++rank) {
      if (items[rank].slot) ranks[rank]->release(*items[rank].slot);
    }
  }

  bool all_slots_return() {
    return eventually([&] {
      return std::ranges::all_of(ranks, [&](Prefill* rank) { return rank->slots().free == setup.slots; });
    });
  }

  Encoder& encoder() { return encoders.front(); }
  Prefill& prefill() { return prefills.front(); }

  Setup setup;
  Server server;
  Server other_server;
  std::deque<Encoder> encoders;
  std::deque<Prefill> prefills;
  std::vector<Prefill*> ranks;
};

inline bool ended_as(const Outcome& outcome, Status status, std::initializer_list<const char*> words = {}) {
  UNSCOPED_INFO(outcome);
  return outcome.status == status &&
         std::ranges::all_of(words, [&](const char* word) { return mentions(outcome.reason, word); });
}

}  // namespace kvferry::test

#define EACH_PLACE() GENERATE(::kvferry::test::Where::this_process, ::kvferry::test::Where::own_process)
#define EACH_SERVER_KIND() GENERATE(true, false)
