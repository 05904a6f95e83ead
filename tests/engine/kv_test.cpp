#include "common/kv_cache.hpp"
#include "engine/cluster.hpp"

namespace kvferry::test {
namespace {

struct KvRank {
  KvRank(const EngineConfig& config, KvScenario& scenario, const KvNode& node, std::uint32_t rank)
      : engine(config),
        cache(scenario.model, node, rank, scenario.dice, [this](std::span<std::byte> bytes) -> LocalRegion {
          return regions.emplace_back(engine.register_memory(bytes.data(), bytes.size()));
        }) {}
  ~KvRank() {
    sender.reset();
    receiver.reset();
    regions.clear();
  }

  void start_sending(const std::string& url) {
    cache.fill();
    sender.emplace(engine, KvSenderConfig{.bootstrap = url, .layout = cache.layout});
  }
  void send_everything(RoomId room) {
    REQUIRE(sender->begin(room));
    sender->send({room, cache.all_pages(false)});
  }
  Outcome sender_outcome(RoomId room) {
    while (!outcomes.contains(room) && sender->wait(patience)) {
      for (const Concluded& concluded : sender->concluded()) outcomes[concluded.room] = concluded.outcome;
    }
    return outcomes.at(room);
  }

  Engine engine;
  std::deque<Region> regions;
  KvCache cache;
  std::optional<KvSender> sender;
  std::optional<KvReceiver> receiver;
  std::map<RoomId, Outcome> outcomes;
};

// Two layers of four heads, and 32 tokens in pages of 4.
KvScenario plain_scenario(std::uint32_t head_size = 64) {
  KvScenario scenario(0, 1);
  scenario.model = {2, {{"kv", 4, head_size, true, true, {0, 1}, 0, 32}}};
  scenario.prefill = scenario.decode = {};
  return scenario;
}

struct Nodes {
  Nodes(const EngineConfig& config, KvScenario& scenario, bool embedded = true)
      : server({.listen = "127.0.0.1:0", .embedded = embedded}), tokens(scenario.model.tokens()) {
    for (std::uint32_t rank = 0; rank < scenario.prefill.ranks(); ++rank) {
      prefills.emplace_back(config, scenario, scenario.prefill, rank).start_sending(server.url());
    }
    for (std::uint32_t rank = 0; rank < scenario.decode.ranks(); ++rank) {
      KvRank& added = decodes.emplace_back(config, scenario, scenario.decode, rank);
      added.receiver.emplace(added.engine, added.cache.layout);
    }
  }

  void stage(RoomId room, bool with_pages = true) {
    for (KvRank& rank : decodes) {
      rank.receiver->stage(room, {server.url(), room, tokens,
                                  with_pages ? std::optional(rank.cache.all_pages(true)) : std::nullopt});
    }
  }

  /// Agrees and settles until the request ends. Gives the first decode rank's outcome.
  Outcome outcome(RequestId request) {
    REQUIRE(eventually([&] {
      Poll agreed = receiver().poll();
      for (KvRank& rank : decodes) agreed = agree(agreed, rank.receiver->poll());
      for (KvRank& rank : decodes) {
        for (const EndedKvRequest& ended : rank.receiver->settle(agreed).ended)
          rank.outcomes[ended.request] = ended.outcome;
      }
      return decodes[0].outcomes.contains(request);
    }));
    return decodes[0].outcomes.at(request);
  }

  void check_landed(RoomId room) {
    REQUIRE(outcome(room) == Outcome());
    for (KvRank& rank : decodes) REQUIRE(rank.cache.holds_what_it_wanted());
    for (KvRank& rank : prefills) REQUIRE(rank.sender_outcome(room) == Outcome());
  }

  bool both_see(const std::vector<OpenRoom>& rooms) {
    return eventually([&] { return sender().open_rooms() == rooms && receiver().open_rooms() == rooms; });
  }

  KvSender& sender() { return *prefills[0].sender; }
  KvReceiver& receiver() { return *decodes[0].receiver; }

  BootstrapServer server;
  std::uint64_t tokens;
  std::deque<KvRank> prefills;
  std::deque<KvRank> decodes;
};

TEST_CASE("KV moves between random layouts, parallel sizes and page lists", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  for (unsigned seed = 0; seed < (transport == Transport::verbs ? 12 : 40); ++seed) {
    CAPTURE(transport, seed);
    KvScenario scenario(1000 + seed, 4);
    Nodes nodes({.transport = transport}, scenario, seed % 2 == 0);
    const bool receiver_first = scenario.dice.coin();
    if (receiver_first) nodes.stage(1);
    for (KvRank& rank : nodes.prefills) {
      REQUIRE(rank.sender->begin(1));
      for (const KvChunk& chunk : scenario.chunks(rank.cache, 1)) rank.sender->send(chunk);
    }
    if (!receiver_first) nodes.stage(1);
    nodes.check_landed(1);
  }
}

TEST_CASE("a room with four senders waits for the late one, and a last chunk may overtake", "[transports]") {
  KvScenario scenario = plain_scenario(2048);
  scenario.prefill.tp_size = 4;
  Nodes nodes({.transport = EACH_TRANSPORT()}, scenario);
  nodes.stage(1);
  const auto send = [&](KvRank& rank) {
    REQUIRE(rank.sender->begin(1));
    rank.sender->send({1, {rank.cache.list(0, 0, 32)}, {}, false});
    rank.sender->send({1});  // Empty, so it takes the small lane.
    CHECK(rank.sender_outcome(1) == Outcome());
    rank.sender->send({1});  // Repeated.
  };
  for (std::size_t rank = 0; rank < 3; ++rank) send(nodes.prefills[rank]);
  CHECK(nodes.receiver().poll().codes == std::vector{Poll::receiving});
  CHECK(nodes.receiver().poll().landed == std::vector{0});
  send(nodes.prefills[3]);
  nodes.check_landed(1);
}

TEST_CASE("decode sees layers land while prefill is still at later ones", "[transports]") {
  KvScenario scenario = plain_scenario();
  Nodes nodes({.transport = EACH_TRANSPORT()}, scenario);
  nodes.stage(1);
  REQUIRE(nodes.sender().begin(1));
  for (const std::uint32_t layer : {0, 1}) {
    nodes.sender().send(
        {1, nodes.prefills[0].cache.all_pages(false), LayerRange{layer, layer + 1}, layer == 1});
    REQUIRE(nodes.receiver().wait(patience));
    const KvSettled settled = nodes.receiver().settle(nodes.receiver().poll());
    CHECK(settled.landed.at(0).layers == LayerRange{layer, layer + 1});
    CHECK(settled.ended.size() == layer);
  }
  CHECK(nodes.decodes[0].cache.holds_what_it_wanted());
}

TEST_CASE("too few pages, or the same bytes twice, fail both sides", "[transports]") {
  KvScenario scenario = plain_scenario();
  Nodes nodes({.transport = EACH_TRANSPORT()}, scenario);
  const KvCache& source = nodes.prefills[0].cache;
  KvPages granted = nodes.decodes[0].cache.all_pages(true);
  REQUIRE(nodes.sender().begin(1));
  Outcome expected{Status::mismatch};
  SECTION("the sender finishes after 3 of 8 pages") {
    nodes.sender().send({1, {source.list(0, 0, 12)}});
    expected.reason = "the sender has those from 0 to 12 and the receiver from 0 to 32";
  }
  SECTION("the sender repeats tokens") {
    nodes.sender().send({1, {source.list(0, 0, 20)}, {}, false});
    nodes.sender().send({1, {source.list(0, 16, 28)}});
    expected.reason = "cannot start at 16";
  }
  SECTION("the sender's prompt is longer") {
    nodes.sender().send({1, {source.list(0, 0, 33)}});
    expected.reason = "the sender has those from 0 to 33";
  }
  SECTION("a page is granted twice") {
    granted.cache.pages[5] = granted.cache.pages[1];
    expected = {Status::invalid_argument, "granted twice"};
  }
  SECTION("too few are granted") {
    granted.cache = {{0, 1, 2}};
    expected = {Status::too_large, "need 8 pages, but 3 are listed"};
  }
  SECTION("one is outside the pool") {
    granted.cache.pages[0] = 11;
    expected = {Status::out_of_bounds, "no page 11"};
  }
  nodes.receiver().stage(1, {nodes.server.url(), 1, 32, granted});
  CHECK(ended_as(nodes.outcome(1), expected.status, {expected.reason.c_str()}));
  CHECK(ended_as(nodes.prefills[0].sender_outcome(1), expected.status, {expected.reason.c_str()}));

  nodes.stage(2);
  nodes.prefills[0].send_everything(2);
  nodes.check_landed(2);
}

TEST_CASE("nothing is read before the ready signal, and the deadline runs meanwhile", "[transports]") {
  const bool comes = GENERATE(true, false);
  KvScenario scenario = plain_scenario();
  Nodes nodes({.transport = EACH_TRANSPORT(), .deadlines = {.peer = comes ? 120s : 2s}}, scenario);
  KvRank& prefill = nodes.prefills[0];
  for (const Region& region : prefill.regions) std::ranges::fill(region.bytes(), std::byte{1});
  const Ready ready;
  nodes.stage(1);
  REQUIRE(nodes.sender().begin(1));
  nodes.sender().send({.room = 1, .pages = prefill.cache.all_pages(false), .ready = ready});
  if (comes) {
    REQUIRE(nodes.both_see({{1, Awaiting::data}}));
    prefill.cache.fill();
    ready.set();
    nodes.check_landed(1);
  } else {
    CHECK(ended_as(prefill.sender_outcome(1), Status::timed_out, {"never ready"}));
    ready.set();
    CHECK(ended_as(nodes.outcome(1), Status::timed_out));
    CHECK(nodes.decodes[0].cache.is_untouched());
  }
}

TEST_CASE("32 rooms pass a receiver that admits 4 at a time", "[transports]") {
  KvScenario scenario = plain_scenario();
  Nodes nodes({.transport = EACH_TRANSPORT()}, scenario);
  std::vector<OpenRoom> waiting;
  for (RoomId room = 0; room < 32; ++room) {
    nodes.stage(room, false);
    nodes.prefills[0].send_everything(room);
    waiting.push_back({room, Awaiting::space});
  }
  for (RoomId first = 0; first < 32; first += 4) {
    REQUIRE(nodes.both_see({waiting.data() + first, waiting.data() + waiting.size()}));
    for (RoomId room = first; room < first + 4; ++room)
      nodes.receiver().grant(room, nodes.decodes[0].cache.all_pages(true));
    for (RoomId room = first; room < first + 4; ++room) REQUIRE(nodes.outcome(room) == Outcome());
    nodes.check_landed(first);
  }
}

TEST_CASE("when each side holds what the other waits for, both say so, and either room can give way",
          "[transports]") {
  const bool by_deadline = GENERATE(false, true);
  KvScenario scenario = plain_scenario();
  Nodes nodes({.transport = EACH_TRANSPORT(), .deadlines = {.space = by_deadline ? 500ms : 300s}}, scenario);
  nodes.prefills[0].send_everything(1);
  REQUIRE(nodes.sender().begin(2));
  nodes.stage(1, false);
  nodes.stage(2);
  if (!by_deadline) REQUIRE(nodes.both_see({{1, Awaiting::space}, {2, Awaiting::data}}));

  if (by_deadline || GENERATE(false, true)) {
    if (!by_deadline) nodes.sender().fail(1, "pre-empted");
    CHECK(ended_as(nodes.outcome(1), by_deadline ? Status::timed_out : Status::failed,
                   {by_deadline ? "no space" : "pre-empted"}));
    nodes.sender().send({2, nodes.prefills[0].cache.all_pages(false)});
    nodes.check_landed(2);
  } else {
    nodes.receiver().cancel(2);
    CHECK(ended_as(nodes.outcome(2), Status::cancelled));
    nodes.receiver().grant(1, nodes.decodes[0].cache.all_pages(true));
    nodes.check_landed(1);
  }

  nodes.receiver().stage(3, {nodes.server.url(), 3, 45});
  CHECK(nodes.receiver().poll().codes == std::vector{Poll::failed});
  CHECK(ended_as(nodes.outcome(3), Status::too_large, {"45 tokens", "pool of 44"}));
}

TEST_CASE("prefill ranks that restart on each other's ports serve the first new room", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  KvScenario scenario = plain_scenario();
  scenario.prefill.tp_size = scenario.decode.tp_size = 2;
  Nodes nodes({.transport = transport}, scenario);
  const auto hand_off = [&](RoomId room) {
    nodes.stage(room);
    for (KvRank& rank : nodes.prefills) rank.send_everything(room);
    nodes.check_landed(room);
  };
  hand_off(1);

  const std::array addresses = {nodes.prefills[1].engine.address(), nodes.prefills[0].engine.address()};
  nodes.prefills.clear();
  for (KvRank& rank : nodes.decodes) REQUIRE(eventually([&] { return rank.engine.links().empty(); }));
  scenario.prefill.tp_size = GENERATE(2, 1);
  for (std::uint32_t rank = 0; rank < scenario.prefill.tp_size; ++rank) {
    nodes.prefills
        .emplace_back(EngineConfig{.listen = addresses.at(rank), .transport = transport}, scenario,
                      scenario.prefill, rank)
        .start_sending(nodes.server.url());
  }
  hand_off(2);
}

struct DecodeState {
  std::optional<KvRank> rank;
};

TEST_CASE("a hold that lapses while the receiver is paused ends as timed out, or whole", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  constexpr std::uint32_t head_size = 32768;  // 32 MiB in all.
  Actor<DecodeState> decode(Where::own_process);
  const BootstrapServer server({.listen = "127.0.0.1:0", .embedded = true});
  KvScenario scenario = plain_scenario(head_size);
  KvRank prefill({.transport = transport, .deadlines = {.transfer = 1s}}, scenario, scenario.prefill, 0);
  prefill.start_sending(server.url());
  decode.call(
      [transport](DecodeState& state, const std::string& url) {
        KvScenario same = plain_scenario(head_size);
        KvRank& rank = state.rank.emplace(EngineConfig{.transport = transport}, same, same.decode, 0);
        rank.receiver.emplace(rank.engine, rank.cache.layout)
            .stage(1, {url, 1, 32, rank.cache.all_pages(true)});
      },
      server.url());
  REQUIRE(prefill.sender->begin(1));
  REQUIRE(
      eventually([&] { return prefill.sender->open_rooms() == std::vector<OpenRoom>{{1, Awaiting::data}}; }));

  decode.pause();
  prefill.sender->send({1, prefill.cache.all_pages(false)});
  CHECK(ended_as(prefill.sender_outcome(1), Status::timed_out, {"still moving"}));
  for (const Region& region : prefill.regions) std::ranges::fill(region.bytes(), std::byte{1});
  decode.resume();
  const Outcome outcome = decode.call([](DecodeState& state) {
    KvReceiver& receiver = *state.rank->receiver;
    KvSettled settled;
    while (settled.ended.empty() && receiver.wait(patience)) settled = receiver.settle(receiver.poll());
    return settled.ended.at(0).outcome;
  });
  // A NIC can have placed everything, without the receiver's CPU, before the hold lapsed.
  if (transport == Transport::verbs && outcome.landed()) {
    CHECK(decode.call([](DecodeState& state) { return state.rank->cache.holds_what_it_wanted(); }));
  } else {
    CHECK(ended_as(outcome, Status::timed_out, {"still moving"}));
  }
}

TEST_CASE("100,000 scattered head slices move between TP 4 and TP 1, either way", "[transports]") {
  const Transport transport = EACH_TRANSPORT();
  KvScenario scenario = plain_scenario(128);
  scenario.model.parts[0].end_token = 6400;
  scenario.prefill.page_tokens = scenario.decode.page_tokens = 16;
  (GENERATE(true, false) ? scenario.prefill : scenario.decode).tp_size = 4;
  Nodes nodes({.transport = transport}, scenario);
  nodes.stage(1);
  for (KvRank& rank : nodes.prefills) rank.send_everything(1);
  nodes.check_landed(1);
  for (KvRank& rank : nodes.prefills) CHECK(rank.engine.stats().work_requests < 5000);
}

TEST_CASE("a KV receiver that meets an embedding sender is told so") {
  KvScenario scenario = plain_scenario();
  Nodes nodes({}, scenario);
  KvRank& prefill = nodes.prefills[0];
  prefill.sender.reset();
  EmbeddingSender sender(prefill.engine, {.bootstrap = nodes.server.url()});
  REQUIRE(sender.begin(1));
  sender.send({1, prefill.regions[0], 0, 1, 8});
  nodes.stage(1);
  CHECK(
      ended_as(nodes.outcome(1), Status::mismatch, {"the sender has embeddings and the receiver KV pages"}));
}

}  // namespace
}  // namespace kvferry::test
