#include "transport/frame_reader.hpp"

#include <algorithm>
#include <array>

namespace kvferry {
namespace {

// Other lanes get their turn after this much.
constexpr std::size_t slice_bytes = 256 << 10;

void expect(bool in_order) {
  if (!in_order) throw_broken_protocol();
}

bool has_claim(const Begin& begin) { return begin.lending == Lending::host || begin.lending == Lending::gpu; }

}  // namespace

void FrameReader::unless_refused(auto check) {
  try {
    if (!incoming_->refused) check(*incoming_);
  } catch (const Error& error) {
    conclude(error.outcome());
  }
}

bool FrameReader::pump() {
  awaits_gpu_ = false;
  // A read that has been stopped ends only when we let go of it, and its answer may never go on.
  if (incoming_ && incoming_->read && incoming_->read->local().revoked()) conclude(Access::revoked_outcome());
  std::size_t moved = 0;
  while (moved < slice_bytes) {
    const std::size_t bytes = step();
    if (bytes == 0) break;
    moved += bytes;
  }
  has_more_ = moved >= slice_bytes || awaits_gpu_;
  return moved > 0;
}

std::size_t FrameReader::step() {
  if (incoming_ && incoming_->pull) return pull();
  if (incoming_ && incoming_->on_device && wait_for_kernels()) return 0;
  if (incoming_ && incoming_->ended) {
    finish();
    return 1;
  }
  std::size_t bytes = 0;
  if (header_read_ < sizeof header_) {
    bytes = read_header();
  } else {
    bytes = header_.kind == FrameKind::data ? read_data() : read_body();
    frame_read_ += bytes;
  }
  if (header_read_ == sizeof header_ && frame_read_ == header_.length) {
    on_frame();
    header_read_ = frame_read_ = 0;
    body_.clear();
  }
  return bytes;
}

std::size_t FrameReader::read_header() {
  const std::size_t bytes = pipe_.read(std::as_writable_bytes(std::span(&header_, 1)).subspan(header_read_));
  header_read_ += bytes;
  if (header_read_ < sizeof header_) return bytes;
  expect(header_.kind <= FrameKind::abort && header_.length <= FrameHeader::max_length);
  if (header_.kind == FrameKind::data) {
    expect(incoming_ && (incoming_->refused || header_.length <= incoming_->unframed));
    incoming_->unframed -= header_.length;
  }
  return bytes;
}

std::size_t FrameReader::read_body() {
  body_.resize(std::min<std::size_t>(header_.length, frame_read_ + slice_bytes));
  return pipe_.read(std::span(body_).subspan(frame_read_));
}

std::size_t FrameReader::read_data() {
  Incoming& incoming = *incoming_;
  const std::size_t limit = std::min(header_.length - frame_read_, slice_bytes);
  if (!incoming.refused) {
    check_hang_up();
    if (incoming.access->on_device()) return read_staged(limit);
    if (const auto entered = incoming.access->enter()) {
      return pipe_.read(incoming.cursor, limit, stores_for(incoming.begin.bytes));
    }
    conclude(Access::revoked_outcome());
  }
  std::array<std::byte, 16 << 10> discarded;  // NOLINT(*-member-init): never read.
  return pipe_.read(std::span(discarded).first(std::min(limit, discarded.size())));
}

// No window guards a one-sided write, so its writer's hang-up is the only sign that it was given up.
void FrameReader::check_hang_up() {
  const Begin& begin = incoming_->begin;
  if (begin.mark.window == no_window && begin.answers == 0 && pipe_.hung_up()) {
    throw Error(Status::peer_lost, "the peer closed the connection");
  }
}

std::size_t FrameReader::read_staged(std::size_t limit) {
  std::size_t space = 0;
  unless_refused([&](Incoming& incoming) { space = incoming.scatterer->space().size(); });
  awaits_gpu_ = space == 0;
  if (awaits_gpu_) return 0;
  const std::size_t bytes =
      pipe_.read(incoming_->scatterer->cursor(), std::min(limit, space), stores_for(incoming_->begin.bytes));
  if (bytes == 0) return 0;
  unless_refused([&](Incoming& incoming) {
    const auto entered = incoming.access->enter_or_throw();
    incoming.scatterer->filled(bytes);
  });
  return bytes;
}

// Reading goes on while the kernels of a few parts run. Only the end waits for them all.
bool FrameReader::wait_for_kernels() {
  unless_refused([&](Incoming& incoming) {
    const std::size_t allowed = incoming.ended ? 0 : cuda::staging_depth;
    auto& settling = incoming.settling;
    while (settling.size() > allowed && settling.front()->settled()) settling.erase(settling.begin());
    awaits_gpu_ = settling.size() > allowed || (incoming.ended && !incoming.access->settled());
  });
  return awaits_gpu_;
}

std::size_t FrameReader::pull() {
  if (incoming_->begin.lending != Lending::host) check_hang_up();
  unless_refused([](Incoming& incoming) {
    const auto entered = incoming.access->enter_or_throw();
    if (incoming.pull->advance()) incoming.pull.reset();
  });
  return incoming_->pull ? slice_bytes : 1;
}

void FrameReader::on_frame() {
  switch (header_.kind) {
    case FrameKind::link_message:
    case FrameKind::user_message:
      return host_.on_frame(header_.kind, body_);
    case FrameKind::begin:
      return on_begin();
    case FrameKind::part:
      return on_part();
    case FrameKind::data:
      return;
    case FrameKind::end:
      return on_end();
    case FrameKind::abort:
      return abandon();
  }
}

void FrameReader::on_begin() {
  expect(!incoming_);
  const Begin& begin = incoming_.emplace(Incoming()).begin;
  wire::Reader{body_}(incoming_->begin, destination_);
  expect(begin.mark.note.size() <= Mark::max_note_bytes && begin.lending <= Lending::gpu_unclaimed &&
         (!has_claim(begin) || pipe_.loans() != nullptr));
  unless_refused([&](Incoming& incoming) {
    incoming.undescribed = begin.bytes;
    if (begin.answers != 0) {
      incoming.read = host_.find_read(begin.answers);
      if (!incoming.read || begin.mark.matters()) throw Error(Status::cancelled, "the read has ended");
      if (incoming.read->local().bytes() != begin.bytes) throw_malformed_batch();
    } else if (!destination_.groups.empty()) {
      const Access outline(registry_, destination_, begin.mark.window, link_);
    }
  });
}

void FrameReader::on_part() {
  expect(incoming_ && (incoming_->refused || incoming_->unframed == 0));
  unless_refused([&](Incoming& incoming) {
    const Begin& begin = incoming.begin;
    if (incoming.granted && incoming.granted->on_device())
      incoming.settling.push_back(std::move(incoming.granted));
    incoming.granted.reset();
    wire::Reader body(body_);
    body(destination_);
    if (!incoming.read)
      incoming.granted = std::make_unique<Access>(registry_, destination_, begin.mark.window, link_);
    Access& access = incoming.read ? incoming.read->local() : *incoming.granted;
    if (access.bytes() > incoming.undescribed) throw_malformed_batch();
    incoming.undescribed -= access.bytes();
    start_part(access, body);
  });
}

void FrameReader::start_part(Access& access, wire::Reader& body) {
  Incoming& incoming = *incoming_;
  const Begin& begin = incoming.begin;
  incoming.access = &access;
  incoming.on_device = incoming.on_device || access.on_device();
  if (begin.lending != Lending::none) {
    body(source_);
    if (begin.lending == Lending::host && access.on_device()) throw_malformed_batch();
    incoming.pull =
        begin.lending == Lending::host
            ? pipe_.loans()->borrow(begin.claim, begin.transfer, source_, access, stores_for(begin.bytes))
            : host_.borrow_from_gpu(source_, access);
    return;
  }
  incoming.cursor = access.cursor();
  incoming.unframed = access.bytes();
  if (!access.on_device()) return;
  if (!incoming.scatterer) incoming.scatterer = std::make_unique<cuda::Scatterer>();
  const auto entered = access.enter_or_throw();
  incoming.scatterer->start(access);
}

void FrameReader::on_end() {
  expect(incoming_.has_value());
  incoming_->ended = true;
  if (!incoming_->on_device) finish();
}

void FrameReader::finish() {
  unless_refused([&](const Incoming& incoming) {
    if (incoming.undescribed > 0 || incoming.unframed > 0) throw_malformed_batch();
    if (has_claim(incoming.begin)) pipe_.loans()->confirm(incoming.begin.claim, incoming.begin.transfer);
  });
  if (!incoming_->refused) {
    incoming_->begin.lending == Lending::gpu_unclaimed ? host_.on_pulled(incoming_->begin.transfer)
                                                       : conclude({});
  }
  incoming_.reset();
}

void FrameReader::trim_buffers() {
  if (incoming_) return;
  trim(body_);
  destination_ = Pieces();
  source_ = Pieces();
}

void FrameReader::after_kernels(auto then) {
  const auto stopped = std::make_shared<Incoming>(std::exchange(*incoming_, Incoming()));
  incoming_->begin = stopped->begin;
  incoming_->refused = true;
  incoming_->ended = stopped->ended;
  stopped->pull.reset();
  cuda::Pending kernels;
  for (const auto& access : stopped->settling) kernels.join(access->launched());
  if (stopped->granted) kernels.join(stopped->granted->launched());
  if (stopped->read) kernels.join(stopped->read->local().launched());
  stragglers_.keep(std::move(kernels), [stopped, then = std::move(then)] { then(*stopped); });
}

void FrameReader::abandon() {
  if (incoming_ && incoming_->on_device) after_kernels([](Incoming&) {});
  incoming_.reset();
}

// A refusal goes out as soon as nothing more can land, so that the writer can stop. The rest of its bytes are
// discarded.
void FrameReader::conclude(Outcome outcome) {
  incoming_->refused = !outcome.landed();
  if (outcome.landed() || !incoming_->on_device) return report(host_, *incoming_, std::move(outcome));
  after_kernels([&host = host_, outcome](Incoming& stopped) { report(host, stopped, outcome); });
}

void FrameReader::report(StreamHost& host, Incoming& incoming, Outcome outcome) {
  incoming.pull.reset();
  incoming.scatterer.reset();
  incoming.settling.clear();
  incoming.granted.reset();
  const Begin& begin = incoming.begin;
  host.on_arrival({begin.transfer, begin.mark, begin.bytes, outcome});
  if (incoming.read) host.on_ended(begin.answers, std::move(outcome));
  incoming.read.reset();
}

}  // namespace kvferry
