#include "transport/frame_writer.hpp"

#include <algorithm>

namespace kvferry {
namespace {

// A stopped transfer has to fill the frame that it is in.
constexpr std::size_t max_data_frame = 1 << 20;
// Other lanes get their turn after this much.
constexpr std::size_t slice_bytes = 256 << 10;
// Below this, copying twice costs less than a loan's bookkeeping.
constexpr std::uint64_t min_loan_bytes = 16 << 10;

constexpr FrameHeader end_frame{FrameKind::end, 0};

}  // namespace

void FrameWriter::take(wire::Bytes& messages, std::vector<std::shared_ptr<Transfer>>& transfers) {
  messages_.insert(messages_.end(), messages.begin(), messages.end());
  messages.clear();
  std::ranges::move(transfers, std::back_inserter(waiting_));
  transfers.clear();
}

void FrameWriter::drop_revoked() {
  if (current_ && current_->local().revoked()) abort_current();
  for (std::shared_ptr<Transfer>& transfer : std::exchange(waiting_, {})) {
    if (transfer->local().revoked()) {
      host_.on_ended(transfer->id, Access::revoked_outcome());
    } else {
      waiting_.push_back(std::move(transfer));
    }
  }
}

bool FrameWriter::pump() {
  std::size_t moved = 0;
  while (moved < slice_bytes && !empty()) {
    if (head_.empty() && frame_left_ == 0) prepare();
    if (head_.empty() && frame_left_ == 0) continue;
    const std::size_t written = write();
    if (written == 0) break;
    moved += written;
  }
  return moved > 0;
}

void FrameWriter::prepare() {
  head_.swap(messages_);
  if (!current_ && !waiting_.empty()) {
    std::shared_ptr<Transfer> next = std::move(waiting_.front());
    waiting_.pop_front();
    begin(std::move(next));
  }
  if (!current_) return;
  frame_left_ = std::min<std::uint64_t>(unframed_, max_data_frame);
  unframed_ -= frame_left_;
  wire::Writer{head_}(FrameHeader{FrameKind::data, static_cast<std::uint32_t>(frame_left_)});
}

void FrameWriter::begin(std::shared_ptr<Transfer> transfer) {
  Access& source = transfer->local();
  std::unique_lock entered = source.enter();
  if (!entered) return host_.on_ended(transfer->id, Access::revoked_outcome());
  std::optional<Loans::Claim> claim;
  if (source.bytes() >= min_loan_bytes && pipe_.loans() != nullptr) {
    claim = pipe_.loans()->lend(source, transfer->id);
  }
  entered.unlock();

  const TransferSpec& spec = transfer->spec;
  const Begin begin{transfer->id, spec.answers,      source.bytes(),
                    spec.mark,    claim.has_value(), claim.value_or(0)};
  append_frame(head_, FrameKind::begin, [&](wire::Bytes& out) {
    wire::Writer{out}(begin, *spec.remote);
    if (begin.lent) wire::Writer{out}(*spec.local);
  });
  if (begin.lent) return;
  payload_ = source.cursor();
  unframed_ = begin.bytes;
  current_ = std::move(transfer);
}

std::size_t FrameWriter::write() {
  std::unique_lock<std::mutex> entered;
  if (current_) {
    entered = current_->local().enter();
    if (!entered) abort_current();
  }
  const auto head = std::span(head_).subspan(head_sent_);
  const std::size_t limit = std::min(frame_left_, slice_bytes);
  const bool ends = current_ && unframed_ == 0 && limit == frame_left_;
  const auto tail = std::as_bytes(std::span(&end_frame, ends ? 1 : 0));
  const std::size_t written = pipe_.write(head, payload_, limit, tail);
  entered = {};

  const std::size_t of_head = std::min(written, head.size());
  const std::size_t of_payload = std::min(written - of_head, limit);
  head_sent_ += of_head;
  frame_left_ -= of_payload;
  if (head_sent_ == head_.size()) {
    head_.clear();
    head_sent_ = 0;
  }
  if (ends && frame_left_ == 0) {
    std::ranges::copy(tail.subspan(written - of_head - of_payload), std::back_inserter(head_));
    current_.reset();
  }
  return written;
}

void FrameWriter::abort_current() {
  head_.resize(head_.size() + std::exchange(frame_left_, 0));
  wire::Writer{head_}(FrameHeader{FrameKind::abort, 0});
  unframed_ = 0;
  const std::shared_ptr<Transfer> stopped = std::move(current_);
  host_.on_ended(stopped->id, Access::revoked_outcome());
}

void FrameWriter::trim_buffers() {
  trim(head_);
  trim(messages_);
}

}  // namespace kvferry
