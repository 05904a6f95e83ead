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
  awaits_gpu_ = false;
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
  if (unframed_ == 0 && undescribed_ > 0) describe_part();
  frame_left_ = std::min<std::uint64_t>(unframed_, max_data_frame);
  unframed_ -= frame_left_;
  if (frame_left_ > 0) {
    wire::Writer{head_}(FrameHeader{FrameKind::data, static_cast<std::uint32_t>(frame_left_)});
  }
}

void FrameWriter::begin(std::shared_ptr<Transfer> transfer) {
  const TransferSpec& spec = transfer->spec;
  Access& source = transfer->local();
  Pieces outline;
  std::optional<Loans::Claim> claim;
  Lending lending = Lending::none;
  try {
    outline = Parts::outline(*spec.remote);
    const std::unique_lock entered = source.enter_or_throw();
    Loans* const loans = pipe_.loans();
    if (transfer->path == Path::pulled) {
      if (loans != nullptr) claim = loans->claim(source, transfer->id);
      lending = claim ? Lending::gpu : Lending::gpu_unclaimed;
    } else if (source.on_device()) {
      gatherer_ = std::make_unique<cuda::Gatherer>(source);
    } else if (transfer->path == Path::any && source.bytes() >= min_loan_bytes && loans != nullptr) {
      claim = loans->lend(source, transfer->id);
      if (claim) lending = Lending::host;
    }
  } catch (const Error& error) {
    return host_.on_ended(transfer->id, error.outcome());
  }
  lent_ = lending != Lending::none;
  const Begin begin{transfer->id, spec.answers, source.bytes(), spec.mark, lending, claim.value_or(0)};
  append_frame(head_, FrameKind::begin, [&](wire::Bytes& out) { wire::Writer{out}(begin, outline); });
  payload_ = source.cursor();
  destination_parts_ = Parts(*spec.remote);
  source_parts_ = Parts(*spec.local);
  undescribed_ = begin.bytes;
  current_ = std::move(transfer);
}

// The answer to a read is one part, because its destination is the reader's to know.
void FrameWriter::describe_part() {
  const TransferSpec& spec = current_->spec;
  const Pieces& destination = destination_parts_.next();
  const bool whole = &destination == spec.remote;
  append_frame(head_, FrameKind::part, [&](wire::Bytes& out) {
    wire::Writer{out}(destination);
    if (lent_) wire::Writer{out}(whole ? *spec.local : source_parts_.next());
  });
  const std::uint64_t bytes = whole ? undescribed_ : measure(destination).bytes;
  undescribed_ -= bytes;
  unframed_ = lent_ ? 0 : bytes;
}

// Gives how many bytes of payload there are to write.
std::size_t FrameWriter::stage(std::unique_lock<std::mutex>& entered) {
  try {
    const std::size_t ready = gatherer_->ready();
    awaits_gpu_ = ready == 0;
    return ready;
  } catch (const Error& error) {
    entered = {};
    abort_current(error.outcome());
    return 0;
  }
}

std::size_t FrameWriter::write() {
  std::unique_lock<std::mutex> entered;
  if (current_) {
    entered = current_->local().enter();
    if (!entered) abort_current();
  }
  const std::size_t most = gatherer_ ? std::min(stage(entered), slice_bytes) : slice_bytes;
  const auto head = std::span(head_).subspan(head_sent_);
  const std::size_t limit = std::min(frame_left_, most);
  if (head.empty() && limit == 0) return 0;
  const bool ends = current_ && undescribed_ == 0 && unframed_ == 0 && limit == frame_left_;
  const auto tail = std::as_bytes(std::span(&end_frame, ends ? 1 : 0));
  const std::size_t written = pipe_.write(head, gatherer_ ? gatherer_->cursor() : payload_, limit, tail);
  entered = {};

  const std::size_t of_head = std::min(written, head.size());
  const std::size_t of_payload = std::min(written - of_head, limit);
  head_sent_ += of_head;
  frame_left_ -= of_payload;
  if (gatherer_) gatherer_->consumed(of_payload);
  if (head_sent_ == head_.size()) {
    head_.clear();
    head_sent_ = 0;
  }
  if (ends && frame_left_ == 0) {
    std::ranges::copy(tail.subspan(written - of_head - of_payload), std::back_inserter(head_));
    gatherer_.reset();
    current_.reset();
  }
  return written;
}

void FrameWriter::abort_current(Outcome cause) {
  if (const std::shared_ptr<cuda::Gatherer> gatherer = std::move(gatherer_)) {
    stragglers_.keep(current_->local().launched(), [gatherer, transfer = current_] {});
  }
  head_.resize(head_.size() + std::exchange(frame_left_, 0));
  wire::Writer{head_}(FrameHeader{FrameKind::abort, 0});
  unframed_ = undescribed_ = 0;
  const std::shared_ptr<Transfer> stopped = std::move(current_);
  host_.on_ended(stopped->id, std::move(cause));
}

void FrameWriter::trim_buffers() {
  destination_parts_ = Parts();
  source_parts_ = Parts();
  trim(head_);
  trim(messages_);
}

}  // namespace kvferry
