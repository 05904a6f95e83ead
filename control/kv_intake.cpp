#include "control/kv_intake.hpp"

#include <fmt/core.h>

#include <map>

#include "control/terms.hpp"

namespace kvferry::control {
namespace {

void check_distinct(std::vector<std::uint32_t> pages, const std::string& part) {
  std::ranges::sort(pages);
  if (const auto twice = std::ranges::adjacent_find(pages); twice != pages.end()) {
    throw Error(Status::invalid_argument, fmt::format("page {} of part '{}' is granted twice", *twice, part));
  }
}

}  // namespace

KvIntake::KvIntake(KvLayout layout, const Deadlines& deadlines, Actions& actions, NewWindows new_windows)
    : Intake(RequestBook::Ending::when_quiet, deadlines, actions, std::move(new_windows)),
      layout_(checked(std::move(layout))),
      shared_pools_(check_buffers(layout_)),
      terms_{layout_.model, layout_.total_layers, {layout_.first_layer, layout_.end_layer}} {
  std::map<RegionId, std::uint64_t> sizes;
  const auto place = [&](const KvBuffer& buffer) {
    sizes[buffer.region.id] = buffer.region.size;
    return Place{buffer.region.id, buffer.offset};
  };
  for (std::size_t index = 0; index < part_count(layout_); ++index) {
    const KvPart& part = part_at(layout_, index);
    PartTerms& terms = terms_.parts.emplace_back(PartTerms{
        part.name, part.dtype, part.heads, part.head_size, part.page_tokens, part.page_stride,
        part.token_stride, part.head_stride, !part.layers.empty() && part.layers[0].v, part.follows_cache});
    for (const KvLayer& layer : part.layers)
      terms.layers.push_back({layer.layer, place(layer.k), layer.v ? place(*layer.v) : Place()});
  }
  for (const auto& [region, size] : sizes) regions_.push_back({region, 0, size});
}

void KvIntake::stage(RequestId id, const KvRequest& request, Clock::time_point now) {
  if (requests_.size() >= max_open_rooms) {
    throw Error(Status::too_large,
                fmt::format("a receiver holds at most {} staged requests", max_open_rooms));
  }
  book_.stage(id, layout_.end_layer - layout_.first_layer);
  const WindowId window = new_windows_(1);
  requests_.emplace(id, Request{.room = request.room,
                                .tokens = request.tokens,
                                .sources = {{window}},
                                .landed_end = layout_.first_layer});
  owners_.emplace(window, Owner{id});
  rooms_.open(window, request.room, request.bootstrap, now);

  const std::uint64_t capacity =
      std::min(std::uint64_t{layout_.cache.pages} * layout_.cache.page_tokens, max_tokens);
  if (request.tokens > capacity) {
    fail(id,
         {Status::too_large,
          fmt::format("room {}: {} tokens do not fit a pool of {}", request.room, request.tokens, capacity)},
         now);
  }
  if (request.pages) grant(id, *request.pages, now);
}

void KvIntake::grant(RequestId id, const KvPages& pages, Clock::time_point now) {
  const auto found = requests_.find(id);
  if (found == requests_.end() || std::exchange(found->second.granted, true)) {
    throw Error(Status::invalid_argument,
                fmt::format("request {} is not staged, or already has its pages", id));
  }
  Request& request = found->second;
  try {
    write_terms(request, pages);
  } catch (const Error& error) {
    return fail(id, {error.status(), fmt::format("room {}: {}", request.room, error.what())}, now);
  }
  for (const Source& source : request.sources) rooms_.grant(source.window, {regions_, request.terms}, now);
}

void KvIntake::write_terms(Request& request, const KvPages& pages) {
  // Unless the caller says otherwise the list reaches the end of the prompt, so that a short one is refused.
  KvPages granted = pages;
  granted.cache.end_token = pages.cache.end_token.value_or(request.tokens);
  std::vector<TokenPages> lists = lists_by_part(layout_, granted, request.tokens);
  check_pages_apart(layout_, shared_pools_, lists);
  for (std::size_t index = 0; index < lists.size(); ++index) {
    const KvPart& part = part_at(layout_, index);
    PartTerms& terms = terms_.parts[index];
    if (!part.follows_cache && std::ranges::count(pages.extras, part.name, &ExtraPages::part) == 0) {
      throw Error(Status::invalid_argument,
                  fmt::format("part '{}' needs a page list, even an empty one", part.name));
    }
    if (index == 0 || !part.follows_cache) check_distinct(lists[index].pages, part.name);
    const std::uint64_t heads = heads_of(part.heads, layout_.tp_size, layout_.tp_rank).count;
    request.expected_bytes +=
        part.layers.size() * (terms.has_v ? 2 : 1) * lists[index].tokens.size() * heads * head_bytes(part);
    terms.list = std::move(lists[index]);
  }
  terms_.tokens = request.tokens;
  request.terms = encode_terms(terms_);
}

// Neither side knows the other's layer ranges beforehand, so every stage meets every stage.
std::vector<Leg> KvIntake::legs(WindowId window, SenderSizes senders, Clock::time_point now) {
  const Owner owner = owners_.at(window);
  Request& request = requests_.at(owner.request);
  if (request.senders) {  // One sender could not be reached, and has been looked up again.
    check_same("tp_size", senders.tp_size, request.senders->tp_size);
    check_same("pp_size", senders.pp_size, request.senders->pp_size);
    return {leg_of(request, owner.source)};
  }
  request.senders = senders;
  request.present = overlapping(layout_.tp_rank, layout_.tp_size, senders.tp_size).size() * senders.pp_size;
  std::vector<Leg> legs = {leg_of(request, 0)};
  for (WindowId further = new_windows_(request.present - 1); legs.size() < request.present; ++further) {
    owners_.emplace(further, Owner{owner.request, legs.size()});
    request.sources.push_back({further});
    rooms_.open_beside(further, window);
    if (request.granted) rooms_.grant(further, {regions_, request.terms}, now);
    legs.push_back(leg_of(request, legs.size()));
  }
  return legs;
}

Leg KvIntake::leg_of(const Request& request, std::size_t source) const {
  const std::uint32_t their_tp = request.senders->tp_size;
  const Interval theirs = overlapping(layout_.tp_rank, layout_.tp_size, their_tp);
  const std::uint64_t their_rank = theirs.first + source % theirs.size();
  const Interval ours = overlapping(their_rank, their_tp, layout_.tp_size);
  return {request.sources[source].window,
          static_cast<std::uint32_t>(source / theirs.size() * their_tp + their_rank),
          layout_.pp_rank * layout_.tp_size + layout_.tp_rank,
          {static_cast<std::uint32_t>(ours.first), static_cast<std::uint32_t>(ours.size()), layout_.tp_size,
           layout_.pp_size}};
}

// Stage by stage, as far as every sender of the stage has come. Throws Error if the stages leave a gap.
std::uint32_t KvIntake::layers_landed(const Request& request) {
  const std::size_t per_stage = request.sources.size() / request.senders->pp_size;
  std::uint32_t landed = 0;
  for (auto rest = std::span(request.sources); !rest.empty(); rest = rest.subspan(per_stage)) {
    const auto stage = rest.first(per_stage);
    if (!std::ranges::all_of(stage, [](const Source& source) { return source.note.has_value(); })) break;
    const std::uint32_t end = stage.front().note->end_layer;
    std::uint32_t done = end;
    for (const Source& source : stage) {
      if (source.note->first_layer != landed || source.note->end_layer != end) {
        throw Error(Status::mismatch,
                    fmt::format("the sender's PP stages do not join up: layer {} is followed by {}", landed,
                                source.note->first_layer));
      }
      done = std::min(done, source.note->done);
    }
    landed = done;
    if (done < end) break;
  }
  return landed;
}

void KvIntake::on_chunk(WindowId window, const Mark& mark, std::uint64_t bytes) {
  const Owner owner = owners_.at(window);
  Request& request = requests_.at(owner.request);
  request.sources[owner.source] = {window, wire::decode<StageNote>(std::as_bytes(std::span(mark.note))),
                                   bytes, mark.last};
  const std::uint32_t landed = std::min(layers_landed(request), layout_.end_layer);
  if (mark.last && std::ranges::all_of(request.sources, &Source::complete)) {
    std::uint64_t total = 0;
    for (const Source& source : request.sources) total += source.bytes;
    check_same("the number of bytes", total, request.expected_bytes);
    check_same("the last layer", landed, layout_.end_layer);
  }
  for (; request.landed_end < landed; ++request.landed_end) {
    book_.on_landed(owner.request, request.landed_end - layout_.first_layer);
    news_ = true;
  }
}

void KvIntake::on_ended(WindowId window, const Outcome& outcome, Transport transport, Clock::time_point now) {
  const RequestId id = owners_.at(window).request;
  if (transport != Transport::automatic) requests_.at(id).transport = transport;
  if (!outcome.landed()) fail(id, outcome, now, rooms_.was_told(window));
}

void KvIntake::on_left(WindowId window, bool safe, Clock::time_point /*now*/) {
  const RequestId id = owners_.extract(window).mapped().request;
  Request& request = requests_.at(id);
  request.safe = request.safe && safe;
  if (--request.present > 0) return;
  book_.on_quiet(id, request.safe);
  news_ = true;
}

void KvIntake::stop_rooms(RequestId id, const Outcome& outcome, Clock::time_point now) {
  for (const Source& source : requests_.at(id).sources) rooms_.fail(source.window, outcome, now);
}

KvSettled KvIntake::settle(const Poll& agreed, Clock::time_point now) {
  KvSettled settled;
  for (RequestBook::Settlement& settlement : settle_book(agreed, now)) {
    const auto layer = [&](std::size_t item) {
      return static_cast<std::uint32_t>(layout_.first_layer + item);
    };
    if (settlement.end_item > settlement.first_item) {
      settled.landed.push_back(
          {settlement.request, {layer(settlement.first_item), layer(settlement.end_item)}});
    }
    if (!settlement.ending) continue;
    const Transport transport = requests_.extract(settlement.request).mapped().transport;
    if (settlement.failed_here) settled.failed_here.push_back(settlement.request);
    settled.ended.push_back({settlement.request, std::move(*settlement.ending), transport, settlement.held});
  }
  return settled;
}

}  // namespace kvferry::control
