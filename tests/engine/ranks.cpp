#include "engine/ranks.hpp"

#include <stdexcept>

namespace kvferry::test {
namespace {

EngineConfig engine_config(const Setup& setup) {
  return {.transport = setup.transport, .deadlines = setup.deadlines, .secret = setup.secret};
}

template <class T>
wire::Bytes raw(std::span<const T> values) {
  return {std::as_bytes(values).begin(), std::as_bytes(values).end()};
}

struct PollLists {
  Poll poll;
  static auto members(auto& self) { return std::tie(self.poll.requests, self.poll.codes, self.poll.landed); }
};

}  // namespace

Buffer::Buffer(Engine& engine, std::size_t size, bool allocated, const std::string& name)
    : own(allocated ? 0 : size),
      region(allocated ? engine.allocate(size, name) : engine.register_memory(own.data(), size, name)) {
  wipe(region.bytes());
}

void Server::start(bool embedded) {
  url = call([embedded](ServerState& state) {
    return state.server.emplace(BootstrapConfig{.listen = "127.0.0.1:0", .embedded = embedded}).url();
  });
}

void Encoder::start(const Setup& setup, const Server& server) {
  call(
      [setup](EncoderState& state, const std::string& url) {
        state.setup = setup;
        state.sender.emplace(state.engine.emplace(engine_config(setup)),
                             SenderConfig{url, setup.node, setup.tp_size, setup.tp_rank, setup.dp_size,
                                          setup.dp_rank, setup.model});
      },
      server.url);
}

bool Encoder::begin(RoomId room) {
  return call([room](EncoderState& state) { return state.sender->begin(room); });
}

void Encoder::send(RoomId room, std::uint64_t rows) {
  call([room, rows](EncoderState& state) {
    constexpr std::uint64_t offset = 24;
    const Setup& setup = state.setup;
    const auto source = [&](std::uint64_t bytes, std::uint64_t seed) -> LocalRegion {
      const Region& region =
          state.sources.emplace(room, Buffer(*state.engine, offset + bytes, setup.allocated))->second.region;
      fill(region.bytes().subspan(offset), seed);
      return region;
    };
    EmbeddingChunk chunk{room,       source(rows * setup.row_bytes(), room), offset, rows, setup.hidden,
                         setup.dtype};
    if (setup.levels > 0)
      chunk.deepstack = {source(rows * setup.row_bytes() * setup.levels, ~room), offset, setup.levels};
    state.sender->send(chunk);
  });
}

void Encoder::begin_and_send(RoomId room, std::uint64_t rows) {
  if (!begin(room)) throw std::runtime_error("begin was refused");
  send(room, rows);
}

void Encoder::fail(RoomId room, const std::string& reason) {
  call([room](EncoderState& state, const std::string& text) { state.sender->fail(room, text); }, reason);
}

bool Encoder::has_links() {
  return call([](EncoderState& state) { return !state.engine->links().empty(); });
}

bool Encoder::has_concluded(RoomId room, std::chrono::milliseconds within) {
  return call([room, within](EncoderState& state) {
    while (!state.concluded.contains(room) && state.sender->wait(within)) {
      for (const Concluded& concluded : state.sender->concluded()) {
        if (!state.concluded.emplace(concluded.room, concluded.outcome).second) {
          throw Error(Status::failed, "a room concluded twice");
        }
        // The source is ours again, so nothing that is read from it now may count.
        const auto [first, end] = state.sources.equal_range(concluded.room);
        for (auto source = first; source != end; ++source) wipe(source->second.region.bytes());
        state.sources.erase(concluded.room);
      }
    }
    return state.concluded.contains(room);
  });
}

Outcome Encoder::outcome(RoomId room) {
  if (!has_concluded(room, patience)) throw std::runtime_error("the room never concluded");
  return call([room](EncoderState& state) { return state.concluded.at(room); });
}

void Prefill::start(const Setup& setup) {
  call([setup](PrefillState& state) {
    state.setup = setup;
    Engine& engine = state.engine.emplace(engine_config(setup));
    const std::uint64_t bytes = setup.slots * setup.slot_bytes;
    EmbeddingReceiverConfig config{
        .pool = {state.pool.emplace(engine, bytes, setup.allocated).region, setup.slot_bytes},
        .hidden = setup.hidden,
        .dtype = setup.dtype,
        .tp_size = setup.tp_size,
        .tp_rank = setup.tp_rank,
        .shard = setup.shard,
        .model = setup.model};
    if (setup.levels > 0) {
      config.deepstack_pool = {
          state.deepstack_pool.emplace(engine, bytes * setup.levels, setup.allocated).region,
          setup.slot_bytes * setup.levels};
      config.deepstack_levels = setup.levels;
    }
    state.receiver.emplace(engine, config);
  });
}

void Prefill::stage(RequestId request, const std::vector<Wanted>& items) {
  call(
      [request](PrefillState& state, const std::vector<Wanted>& wanted) {
        std::vector<EmbeddingItem> staged;
        staged.reserve(wanted.size());
        for (const Wanted& item : wanted) {
          staged.push_back({static_cast<std::uint32_t>(staged.size()), item.bootstrap, item.room, item.rows});
        }
        state.receiver->stage(request, staged);
      },
      items);
}

void Prefill::cancel(RequestId request) {
  call([request](PrefillState& state) { state.receiver->cancel(request); });
}

void Prefill::release(SlotId slot) {
  call([slot](PrefillState& state) {
    wipe(state.slot(slot));
    state.receiver->release({&slot, 1});
  });
}

Poll Prefill::poll() {
  return call([](PrefillState& state) {
           state.receiver->wait(2ms);
           return PollLists{state.receiver->poll()};
         })
      .poll;
}

void Prefill::settle(const Poll& agreed) {
  call(
      [](PrefillState& state, const PollLists& lists) {
        const Settled settled = state.receiver->settle(lists.poll);
        state.items.insert(state.items.end(), settled.items.begin(), settled.items.end());
        for (const EndedRequest& ended : settled.ended) {
          if (!state.ended.emplace(ended.request, ended.outcome).second)
            throw Error(Status::failed, "a request ended twice");
        }
      },
      PollLists{agreed});
}

Outcome Prefill::outcome(RequestId request) { return outcomes({this}, request).front(); }

std::optional<Outcome> Prefill::ended(RequestId request) {
  if (!call([request](PrefillState& state) { return state.ended.contains(request); })) return std::nullopt;
  return call([request](PrefillState& state) { return state.ended.at(request); });
}

std::vector<LandedItem> Prefill::items() {
  const wire::Bytes bytes = call([](PrefillState& state) { return raw<LandedItem>(state.items); });
  std::vector<LandedItem> items(bytes.size() / sizeof(LandedItem));
  std::ranges::copy(bytes, std::as_writable_bytes(std::span(items)).begin());
  return items;
}

bool Prefill::has_rows_of(const LandedItem& item) {
  return call([item](PrefillState& state) {
    const auto check = [&](const Buffer& pool, std::uint64_t levels, std::uint64_t seed) {
      const std::uint64_t slot_bytes = state.setup.slot_bytes * levels;
      const std::uint64_t row_bytes = state.setup.row_bytes() * levels;
      const auto slot = pool.region.bytes().subspan(item.slot.value() * slot_bytes, slot_bytes);
      return holds(slot.first(item.row_count * row_bytes), seed, item.row_start * row_bytes) &&
             untouched(slot.subspan(item.row_count * row_bytes));
    };
    return check(*state.pool, 1, item.room) && item.deepstack_levels == state.setup.levels &&
           (!state.deepstack_pool || check(*state.deepstack_pool, state.setup.levels, ~item.room));
  });
}

bool Prefill::pool_is_untouched() {
  return call([](PrefillState& state) { return untouched(state.pool->region.bytes()); });
}

SlotCounts Prefill::slots() {
  return call([](PrefillState& state) { return state.receiver->slots(); });
}

std::vector<SlotId> Prefill::awaiting_release() {
  return call([](PrefillState& state) { return state.receiver->awaiting_release(); });
}

EngineStats Prefill::stats() {
  return call([](PrefillState& state) { return state.engine->stats(); });
}

void settle_together(const std::vector<Prefill*>& ranks) {
  Poll agreed = ranks.front()->poll();
  for (Prefill* rank : std::span(ranks).subspan(1)) agreed = agree(agreed, rank->poll());
  for (Prefill* rank : ranks) rank->settle(agreed);
}

std::vector<Outcome> outcomes(const std::vector<Prefill*>& ranks, RequestId request) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (!ranks.front()->ended(request)) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("the request never ended");
    settle_together(ranks);
  }
  std::vector<Outcome> all;
  all.reserve(ranks.size());
  for (Prefill* rank : ranks) all.push_back(rank->ended(request).value());
  return all;
}

}  // namespace kvferry::test
