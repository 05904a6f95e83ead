// The real machines and plans of many ranks, joined by a loop that copies bytes.
#include "control/kv_plan.hpp"

#include <map>

#include "common/kv_cache.hpp"
#include "control/kv_intake.hpp"
#include "control/taking.hpp"

namespace kvferry::test {
namespace {

std::vector<std::pair<RegionId, Pieces::Span>> pieces_of(const Pieces& side) {
  std::vector<std::pair<RegionId, Pieces::Span>> all;
  auto field = side.fields.begin();
  auto pages = side.pages.begin();
  for (const Pieces::Group& group : side.groups) {
    for (const auto end = field + group.fields; field != end; ++field) {
      for (std::uint64_t i = 0; i < std::uint64_t{group.pages} * field->outer_count * field->inner_count;
           ++i) {
        const std::uint64_t page = pages[static_cast<long>(i / field->inner_count / field->outer_count)];
        all.push_back(
            {field->region,
             {field->offset_of(page, i / field->inner_count % field->outer_count, i % field->inner_count),
              field->length}});
      }
    }
    pages += group.pages;
  }
  return all;
}

struct World {
  struct Prefill {
    KvCache cache;
    Actions actions{};
    SendingRooms rooms{{.tp_size = cache.layout.tp_size,
                        .tp_rank = cache.layout.tp_rank,
                        .pp_size = cache.layout.pp_size,
                        .pp_rank = cache.layout.pp_rank},
                       {},
                       actions};
    std::uint64_t bytes_sent = 0;
  };
  struct Decode {
    KvCache cache;
    NewWindows new_windows;
    Actions actions{};
    KvIntake intake{cache.layout, {}, actions, new_windows};
  };

  explicit World(KvScenario& given) : scenario(given) {
    const auto enroll = [this](std::span<std::byte> bytes) {
      memories.push_back(bytes);
      return LocalRegion{memories.size() - 1, bytes.size()};
    };
    const auto new_windows = [this](std::size_t count) {
      return std::exchange(next_window, next_window + count);
    };
    for (std::uint32_t rank = 0; rank < scenario.prefill.ranks(); ++rank) {
      prefills.emplace_back(new Prefill{{scenario.model, scenario.prefill, rank, scenario.dice, enroll}})
          ->cache.fill();
      prefills.back()->rooms.begin(1, now);
    }
    for (std::uint32_t rank = 0; rank < scenario.decode.ranks(); ++rank) {
      decodes.emplace_back(
          new Decode{{scenario.model, scenario.decode, rank, scenario.dice, enroll}, new_windows});
    }
  }

  // The link between prefill rank p and decode rank d is 100 p + d.
  void stage() {
    for (std::size_t rank = 0; rank < decodes.size(); ++rank) {
      Decode& decode = *decodes[rank];
      decode.intake.stage(1, {"server", 1, scenario.model.tokens(), decode.cache.all_pages(true)}, now);
      const SenderSizes sizes{scenario.prefill.tp_size,
                              static_cast<std::uint32_t>(scenario.prefill.stage_starts.size())};
      for (const Leg& leg : decode.intake.on_found(take_one<Locate>(decode.actions).window, sizes, now)) {
        const LinkId link = 100 * leg.sender + rank;
        decode.intake.rooms().on_met(
            leg.window, {link, Transport::verbs, true, leg.rank, leg.fanout, {leg.sender, sizes}}, now);
        prefills[leg.sender]->rooms.on(link, Transport::verbs, take_one<Ask>(decode.actions), now);
      }
    }
  }

  void send(std::size_t rank, const KvChunk& chunk) {
    Prefill& prefill = *prefills[rank];
    prefill.rooms.send(1, plan_kv(std::make_shared<KvLayout>(checked(prefill.cache.layout)), chunk), now);
  }

  /// Carries out the writes so far, in any order.
  void deliver() {
    std::vector<Write> writes;
    for (auto& prefill : prefills)
      std::ranges::move(take<Write>(prefill->actions), std::back_inserter(writes));
    scenario.dice.shuffle(writes);
    for (const Write& write : writes) {
      const auto from = pieces_of(write.batch->local());
      const auto to = pieces_of(write.batch->remote());
      std::uint64_t bytes = 0;
      for (std::size_t i = 0; i < from.size(); ++i) {
        std::memcpy(&memories[to[i].first][to[i].second.offset],
                    &memories[from[i].first][from[i].second.offset], to[i].second.length);
        bytes += to[i].second.length;
      }
      const auto answer =
          decodes[write.link % 100]->intake.rooms().on_arrival(write.link, write.mark, bytes, {}, now);
      prefills[write.link / 100]->bytes_sent += bytes;
      prefills[write.link / 100]->rooms.on_written(1, write.link, write.mark.window,
                                                   answer.value_or(Outcome{Status::cancelled}), now);
    }
  }

  Outcome sender_outcome(std::size_t rank = 0) {
    return prefills[rank]->rooms.take_concluded().at(0).outcome;
  }

  KvScenario& scenario;
  Clock::time_point now;
  WindowId next_window = 1;
  std::vector<std::span<std::byte>> memories;
  std::vector<std::unique_ptr<Prefill>> prefills;
  std::vector<std::unique_ptr<Decode>> decodes;
};

// Four layers of two heads, and 32 tokens in pages of 4.
KvScenario plain_scenario(std::uint32_t heads = 2) {
  KvScenario scenario(0, 1);
  scenario.model = {4, {{"kv", heads, 4, true, true, {0, 1, 2, 3}, 0, 32}}};
  scenario.prefill = scenario.decode = {};
  return scenario;
}

TEST_CASE("any cache is resliced to any other: every element right, each sent once, nothing else touched") {
  for (unsigned seed = 0; seed < 400; ++seed) {
    CAPTURE(seed);
    KvScenario scenario(seed, 8);
    World world(scenario);
    world.stage();
    for (std::size_t rank = 0; rank < world.prefills.size(); ++rank) {
      for (const KvChunk& chunk : scenario.chunks(world.prefills[rank]->cache, 1)) world.send(rank, chunk);
    }
    world.deliver();

    std::uint64_t surplus = 0;
    for (std::size_t rank = 0; rank < world.prefills.size(); ++rank) {
      REQUIRE(world.sender_outcome(rank) == Outcome());
      surplus += world.prefills[rank]->bytes_sent;
    }
    for (auto& decode : world.decodes) {
      const KvSettled settled = decode->intake.settle(decode->intake.poll(), world.now);
      REQUIRE(settled.ended.at(0).outcome == Outcome());
      REQUIRE(settled.landed.at(0).layers ==
              LayerRange{decode->cache.layout.first_layer, decode->cache.layout.end_layer});
      REQUIRE(decode->cache.holds_what_it_wanted());
      surplus -= decode->cache.wanted_bytes();
    }
    REQUIRE(surplus == 0);
  }
}

TEST_CASE("replicas of a head share the load") {
  KvScenario scenario = plain_scenario();
  scenario.prefill.tp_size = 4;
  World world(scenario);
  world.stage();
  for (std::size_t rank = 0; rank < 4; ++rank)
    world.send(rank, {1, world.prefills[rank]->cache.all_pages(false)});
  world.deliver();
  for (const auto& prefill : world.prefills)
    CHECK(prefill->bytes_sent == world.decodes[0]->cache.wanted_bytes() / 4);
}

TEST_CASE("a layer has landed once every sender has sent all its tokens") {
  KvScenario scenario = plain_scenario();
  scenario.prefill = {2, {0, 3}};
  World world(scenario);
  world.stage();
  const auto landed_after = [&](std::size_t rank, LayerRange layers, std::uint64_t first, std::uint64_t end) {
    world.send(rank, {1, {world.prefills[rank]->cache.list(0, first, end)}, layers, false});
    world.deliver();
    return world.decodes[0]->intake.poll().landed.at(0);
  };
  CHECK(landed_after(0, {0, 3}, 0, 32) == 0);
  CHECK(landed_after(1, {0, 3}, 0, 30) == 0);
  CHECK(landed_after(1, {0, 2}, 30, 32) == 2);
  CHECK(landed_after(2, {3, 4}, 0, 32) == 2);
  CHECK(landed_after(1, {2, 3}, 30, 32) == 3);
  CHECK(landed_after(3, {3, 4}, 0, 32) == 4);
  CHECK(world.decodes[0]->intake.poll().codes.at(0) == Poll::receiving);
}

TEST_CASE("layouts that differ are refused before any byte moves, naming the field and both values") {
  KvScenario scenario = plain_scenario();
  World world(scenario);
  world.stage();
  KvLayout& ours = world.prefills[0]->cache.layout;
  const char* expected = "";
  SECTION("model") {
    ours.model = "other", expected = "model differs: the sender has 'other' and the receiver 'model'";
  }
  SECTION("dtype") {
    ours.cache.dtype = DType::float16,
    expected = "dtype differs: the sender has float16 and the receiver bfloat16";
  }
  SECTION("heads") { ours.cache.heads = 1, expected = "heads differs: the sender has 1 and the receiver 2"; }
  SECTION("head size") {
    ours.cache.head_size = 2, expected = "head_size differs: the sender has 2 and the receiver 4";
  }
  SECTION("page size") {
    ours.cache.page_tokens = 3, expected = "divides the other, differs: the sender has 3 and the receiver 4";
  }
  SECTION("layer count") {
    ours.end_layer = ours.total_layers = 5,
    expected = "total_layers differs: the sender has 5 and the receiver 4";
  }
  SECTION("a layer") {
    ours.cache.layers.pop_back(),
        expected = "part 'kv' differs: the sender has none and the receiver layer 3";
  }
  SECTION("MLA") {
    for (KvLayer& layer : ours.cache.layers) layer.v.reset();
    expected = "the sender has one tensor and the receiver K and V";
  }
  SECTION("extras") {
    ours.extras.push_back({.name = "aux", .head_size = 1, .pages = 1});
    expected = "extras differs: the sender has ['aux'] and the receiver []";
  }
  world.send(0, {1, {world.prefills[0]->cache.list(0, 0, 3)}});
  CHECK(take<Write>(world.prefills[0]->actions).empty());
  const Outcome outcome = world.sender_outcome();
  CAPTURE(outcome);
  CHECK((outcome.status == Status::mismatch && mentions(outcome.reason, expected)));
  CHECK(take_one<Ended>(world.prefills[0]->actions).outcome == outcome);
}

TEST_CASE("a failed request ends only when every rank's writes have stopped") {
  KvScenario scenario = plain_scenario();
  scenario.decode.tp_size = 2;
  World world(scenario);
  world.stage();
  KvIntake& first = world.decodes[0]->intake;
  KvIntake& second = world.decodes[1]->intake;
  const auto settle = [&] {
    const Poll agreed = agree(first.poll(), second.poll());
    CHECK(agreed.codes.at(0) == Poll::failed);
    const std::size_t ended = first.settle(agreed, world.now).ended.size();
    const KvSettled settled = second.settle(agreed, world.now);
    CHECK(settled.ended.size() == ended);
    return settled.ended;
  };
  const bool fenced = GENERATE(true, false);
  first.rooms().on_link_closed(0, {Status::peer_lost, "gone"}, fenced, world.now);
  CHECK(settle().empty());
  CHECK(second.rooms().open_rooms() == std::vector<OpenRoom>{{1, Awaiting::stop}});
  CHECK(settle().empty());
  second.rooms().on(1, Drained{take_one<Stop>(world.decodes[1]->actions).window}, world.now);
  CHECK(settle().at(0).pages_held == !fenced);
}

KvLayout llama(std::uint32_t tp_size, KvOrder order, KvPacking packing) {
  KvLayout layout{.total_layers = 80, .end_layer = 80, .tp_size = tp_size};
  const LocalRegion region{1, std::uint64_t{1} << 40U};
  layout.cache = arranged({.heads = 8, .head_size = 128, .page_tokens = 16, .pages = 1024}, layout, order,
                          packing, {&region, 1});
  return checked(layout);
}

TEST_CASE("pieces are as long as both layouts allow, and a batch's size follows the page list") {
  using enum KvOrder;
  using enum KvPacking;
  const auto [prefill_tp, order, packing, length, fields] =
      GENERATE(table<std::uint32_t, KvOrder, KvPacking, std::uint64_t, std::size_t>(
          {{8, token_major, apart, 4096, 160},
           {8, token_major, by_page, 8192, 80},
           {8, token_major, by_head, 8192, 80},
           {4, token_major, apart, 256, 160},
           {4, head_major, by_head, 8192, 80}}));
  KvPages pages{{std::vector<std::uint32_t>(512)}};
  std::iota(pages.cache.pages.begin(), pages.cache.pages.end(), 0);
  Actions actions;
  KvIntake intake(llama(8, order, packing), {}, actions, [](std::size_t) { return 1; });
  intake.stage(1, {"server", 1, 8192, pages}, {});
  const Leg leg = intake.on_found(1, {prefill_tp, 1}, {}).at(0);
  intake.rooms().on_met(1, {.rank = leg.rank, .fanout = leg.fanout}, {});
  const Ask ask = take_one<Ask>(actions);
  const Ask* const asks = &ask;

  std::any memo;
  const Batch batch = plan_kv(std::make_shared<KvLayout>(llama(prefill_tp, order, packing)), {1, pages})
                          .plan({&asks, 1}, memo)
                          .at(0)
                          .batch;
  CHECK(batch.local().fields.at(0).length == length);
  CHECK(batch.local().fields.size() == fields);
  CHECK(batch.local().pages.size() == 512);
}

// Four bytes a token, at `offset` within each of the cache's pages.
KvPart scales_at(const KvLayout& layout, std::uint64_t offset) {
  return {.name = "scales",
          .dtype = DType::float32,
          .head_size = 1,
          .page_tokens = 16,
          .pages = layout.cache.pages,
          .page_stride = layout.cache.page_stride,
          .token_stride = 4,
          .layers = {{0, {layout.cache.layers[0].k.region, offset}}},
          .follows_cache = true};
}

TEST_CASE("parts may interleave, wherever they share no byte") {
  KvLayout layout{.total_layers = 1, .end_layer = 1};
  const LocalRegion region{1, 1 << 20};
  layout.cache = {.dtype = DType::uint8,
                  .heads = 2,
                  .head_size = 6,
                  .page_tokens = 16,
                  .pages = 3,
                  .page_stride = 400,
                  .token_stride = 20,
                  .head_stride = 6,
                  .layers = {{0, {region, 100}}}};
  const std::uint64_t token_stride = GENERATE(4, 20);
  std::vector<bool> taken(region.size);
  for (std::uint64_t token = 0; token < 3 * 16; ++token)
    std::fill_n(taken.begin() + static_cast<long>(100 + token / 16 * 400 + token % 16 * 20), 12, true);
  for (std::uint64_t offset = 0; offset < 1400; ++offset) {
    layout.extras = {scales_at(layout, offset)};
    layout.extras[0].token_stride = token_stride;
    bool shared = false;
    for (std::uint64_t byte = 0; byte < 3 * 16 * 4; ++byte)
      shared = shared || taken[offset + byte / 64 * 400 + byte % 64 / 4 * token_stride + byte % 4];
    CAPTURE(offset, token_stride);
    REQUIRE(thrown_by([&] { checked(layout); }).landed() == !shared);
  }
}

TEST_CASE("parts with their own pages may share a pool, but not a page of it") {
  KvLayout layout = llama(8, KvOrder::token_major, KvPacking::by_page);
  layout.extras = {{.name = "state",
                    .dtype = DType::uint8,
                    .head_size = 16384,
                    .pages = 512,
                    .page_stride = 16384,
                    .layers = {{0, layout.cache.layers[0].k}}}};
  Actions actions;
  KvIntake intake(layout, {}, actions, [](std::size_t) { return 1; });
  const std::uint32_t slot = GENERATE(0, 1, 2, 3, 4);  // Each is two of the cache's pages.
  intake.stage(1, {"server", 1, 32, KvPages{{{7, 2}}, {{"state", {{slot}}}}}}, {});
  const KvSettled settled = intake.settle(intake.poll(), {});
  REQUIRE(settled.ended.size() == slot % 2);
  if (slot % 2 == 1) CHECK(mentions(settled.ended[0].outcome.reason, "pages granted to them overlap"));
}

TEST_CASE("a layout that overlaps itself or leaves its memory is refused") {
  KvLayout layout = llama(4, KvOrder::token_major, KvPacking::by_head);
  const char* expected = "";
  SECTION("a page longer than its stride") {
    layout.cache.page_stride -= 257, expected = "more than the page stride";
  }
  SECTION("V on top of K") { layout.cache.layers[3].v->offset += 1, expected = "overlap"; }
  SECTION("two layers in one place") {
    layout.cache.layers[3].k = layout.cache.layers[2].k, expected = "overlap";
  }
  SECTION("scales on top of the cache") {
    layout.extras = {scales_at(layout, 0)},
    expected = "part 'kv' at offset 0 and of part 'scales' at offset 0";
  }
  SECTION("a buffer of no layer on the cache's pages") {
    layout.cache.layers.back().layer = KvLayer::none, expected = "needs a layer";
  }
  SECTION("past the region") {
    layout.cache.layers[0].k.region.size = 4096, expected = "its region has 4096";
  }
  SECTION("wrapping") { layout.cache.page_stride = std::uint64_t{1} << 62U, expected = "too large"; }
  SECTION("heads") { layout.tp_size = 3, expected = "8 heads cannot be spread evenly over tp_size 3"; }
  SECTION("stage") { layout.pp_size = 2, expected = "stage 0 of 2 cannot have layers 0 to 79"; }
  const Outcome outcome = thrown_by([&] { checked(layout); });
  CAPTURE(outcome);
  CHECK(mentions(outcome.reason, expected));
}

}  // namespace
}  // namespace kvferry::test
