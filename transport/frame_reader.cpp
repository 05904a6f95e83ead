#include "transport/frame_reader.hpp"

#include <algorithm>
#include <array>

namespace kvferry {
namespace {

// Other lanes get their turn after this much.
constexpr std::size_t slice_bytes = 256 << 10;

void expect(bool in_order) {
  if (!in_order) throw Error(Status::mismatch, "the peer broke the wire protocol");
}

}  // namespace

bool FrameReader::pump() {
  std::size_t moved = 0;
  while (moved < slice_bytes) {
    const std::size_t bytes = step();
    if (bytes == 0) break;
    moved += bytes;
  }
  has_more_ = moved >= slice_bytes;
  return moved > 0;
}

std::size_t FrameReader::step() {
  if (incoming_ && incoming_->begin.lent) return pull();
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
    trim(body_);
  }
  return bytes;
}

std::size_t FrameReader::read_header() {
  const std::size_t bytes = pipe_.read(std::as_writable_bytes(std::span(&header_, 1)).subspan(header_read_));
  header_read_ += bytes;
  if (header_read_ < sizeof header_) return bytes;
  expect(header_.kind <= FrameKind::abort && header_.length <= FrameHeader::max_length);
  if (header_.kind == FrameKind::data) {
    expect(incoming_ && header_.length <= incoming_->unframed);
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
  if (incoming.access != nullptr) {
    // No window guards a one-sided write, so its writer's hang-up is the only sign that it was given up.
    if (incoming.begin.mark.window == no_window && incoming.begin.answers == 0 && pipe_.hung_up()) {
      throw Error(Status::peer_lost, "the peer closed the connection");
    }
    if (const auto entered = incoming.access->enter()) {
      return pipe_.read(incoming.cursor, limit, stores_for(incoming.begin.bytes));
    }
    conclude(Access::revoked_outcome());
  }
  std::array<std::byte, 16 << 10> discarded;  // NOLINT(*-member-init): never read.
  return pipe_.read(std::span(discarded).first(std::min(limit, discarded.size())));
}

std::size_t FrameReader::pull() {
  Outcome outcome = Access::revoked_outcome();
  try {
    if (const auto entered = incoming_->access->enter()) {
      if (!incoming_->pull->advance()) return slice_bytes;
      outcome = {};
    }
  } catch (const Error& error) {
    outcome = error.outcome();
  }
  conclude(std::move(outcome));
  incoming_.reset();
  return 1;
}

void FrameReader::on_frame() {
  switch (header_.kind) {
    case FrameKind::link_message:
    case FrameKind::user_message:
      return host_.on_frame(header_.kind, body_);
    case FrameKind::begin:
      return on_begin();
    case FrameKind::data:
      return;
    case FrameKind::end:
      expect(incoming_ && incoming_->unframed == 0);
      if (incoming_->access != nullptr) conclude({});
      return incoming_.reset();
    case FrameKind::abort:
      return incoming_.reset();
  }
}

void FrameReader::on_begin() {
  expect(!incoming_);
  Incoming& incoming = incoming_.emplace();
  wire::Reader body(body_);
  body(incoming.begin, incoming.destination);
  if (incoming.begin.lent) body(incoming.source);
  expect(incoming.begin.mark.note.size() <= Mark::max_note_bytes);
  expect(!incoming.begin.lent || pipe_.loans() != nullptr);
  incoming.unframed = incoming.begin.bytes;
  try {
    admit();
  } catch (const Error& error) {
    conclude(error.outcome());
    if (incoming.begin.lent) incoming_.reset();
  }
}

void FrameReader::admit() {
  Incoming& incoming = *incoming_;
  const Begin& begin = incoming.begin;
  if (begin.answers == 0) {
    incoming.access = &incoming.granted.emplace(registry_, incoming.destination, begin.mark.window, link_);
  } else {
    incoming.read = host_.find_read(begin.answers);
    if (!incoming.read || begin.mark.matters()) throw Error(Status::cancelled, "the read has ended");
    incoming.access = &incoming.read->local();
  }
  if (incoming.access->bytes() != begin.bytes) throw Error(Status::out_of_bounds, "the batch is malformed");
  incoming.cursor = incoming.access->cursor();
  if (begin.lent) {
    incoming.pull = pipe_.loans()->borrow(begin.claim, begin.transfer, incoming.source, *incoming.access);
  }
}

// A refusal goes out at once, so that the writer can stop. The rest of its bytes are discarded.
void FrameReader::conclude(Outcome outcome) {
  Incoming& incoming = *incoming_;
  incoming.pull.reset();
  incoming.access = nullptr;
  incoming.granted.reset();
  const Begin& begin = incoming.begin;
  host_.on_arrival({begin.transfer, begin.mark, begin.bytes, outcome});
  if (incoming.read) host_.on_ended(begin.answers, std::move(outcome));
  incoming.read.reset();
}

}  // namespace kvferry
