#include "transport/stream_lane.hpp"

#include <algorithm>

namespace kvferry {
namespace {

Outcome outcome_of(const std::exception& failure) {
  const auto* error = dynamic_cast<const Error*>(&failure);
  return {error != nullptr ? error->status() : Status::failed, failure.what()};
}

}  // namespace

StreamLane::StreamLane(std::unique_ptr<Pipe> pipe, Reactor& reactor, Registry& registry, LinkId link,
                       std::shared_ptr<StreamHost> host, Broken on_broken)
    : reactor_(reactor),
      host_(std::move(host)),
      on_broken_(std::move(on_broken)),
      pipe_(std::move(pipe)),
      writer_(std::in_place, *pipe_, *host_, stragglers_),
      reader_(std::in_place, *pipe_, *host_, registry, link, stragglers_) {}

void StreamLane::start() {
  with_pipe([&](Pipe& pipe) { reactor_.watch(*this, pipe.descriptor(), pipe.watch_writable()); });
}

void StreamLane::send(FrameKind kind, std::span<const std::byte> message) {
  {
    const std::lock_guard lock(inbox_mutex_);
    if (closing_) return;
    append_frame(inbox_messages_, kind,
                 [&](wire::Bytes& out) { out.insert(out.end(), message.begin(), message.end()); });
    inbox_filled_ = true;
  }
  flush_or_wake(true);
}

void StreamLane::submit(std::shared_ptr<Transfer> transfer) {
  // The caller's thread starts what is quick to start, and so saves a wake-up.
  constexpr std::uint64_t quick_bytes = 64 << 10;
  const bool quick = transfer->local().bytes() <= quick_bytes;
  {
    const std::lock_guard lock(inbox_mutex_);
    if (closing_) return;
    inbox_transfers_.push_back(std::move(transfer));
    inbox_filled_ = true;
  }
  flush_or_wake(quick);
}

void StreamLane::flush_or_wake(bool flush) {
  if (!flush || backlog_ || drive_writer(false) == Step::contended || backlog_) reactor_.wake(*this);
}

void StreamLane::drop_revoked() {
  revocations_ = true;
  reactor_.wake(*this);
}

void StreamLane::close() {
  closing_ = true;
  reactor_.wake(*this);
}

Step StreamLane::drive(bool arm) {
  if (closing_) return tear_down();
  const Step written = drive_writer(arm);
  if (written == Step::worked && backlog_) reactor_.wake(*this);
  return std::max(written, drive_reader(arm));
}

Step StreamLane::drive_writer(bool arm) {
  if (!inbox_filled_ && !backlog_) return Step::idle;
  const std::unique_lock lock(writing_, std::try_to_lock);
  if (!lock) return Step::contended;
  if (!writer_ || write_failed_) return Step::idle;
  backlog_ = true;
  const bool sweep = revocations_ && revocations_.exchange(false);
  try {
    if (inbox_filled_) {
      const std::lock_guard inbox(inbox_mutex_);
      writer_->take(inbox_messages_, inbox_transfers_);
      trim(inbox_messages_);
      inbox_filled_ = false;
    }
    if (sweep) writer_->drop_revoked();
    if (arm) pipe_->arm(true);
    const bool moved = writer_->pump();
    backlog_ = !writer_->empty();
    if (writer_->awaits_gpu() || stragglers_.any()) reactor_.wake(*this);
    return moved || sweep ? Step::worked : Step::idle;
  } catch (const std::exception& error) {  // The reader reports it: the peer's last words may explain it.
    write_failure_ = outcome_of(error);
    write_failed_ = true;
    return Step::worked;
  }
}

Step StreamLane::drive_reader(bool arm) {
  const std::unique_lock lock(reading_, std::try_to_lock);
  if (!lock) return Step::contended;
  if (!reader_ || broken_) return Step::idle;
  Outcome cause;
  try {
    if (take_signal()) pipe_->take_events();
    if (arm) pipe_->arm(false);
    const bool write_failed = write_failed_;
    const bool moved = reader_->pump();
    if (stragglers_.any()) stragglers_.sweep();
    if (reader_->has_more() || stragglers_.any()) reactor_.wake(*this);
    if (moved || !write_failed) return moved ? Step::worked : Step::idle;
    cause = *write_failure_;
  } catch (const std::exception& error) {
    cause = outcome_of(error);
  }
  broken_ = true;
  on_broken_(std::move(cause));
  return Step::worked;
}

void StreamLane::rest_reader() {
  const std::unique_lock lock(reading_, std::try_to_lock);
  if (lock && reader_) reader_->trim_buffers();
}

void StreamLane::rest() {
  rest_reader();
  const std::unique_lock lock(writing_, std::try_to_lock);
  if (!lock || !writer_ || !writer_->empty() || inbox_filled_) return;
  writer_->trim_buffers();
  with_pipe([](Pipe& pipe) { pipe.rest(); });
}

Step StreamLane::tear_down() {
  const std::unique_lock writing(writing_, std::try_to_lock);
  const std::unique_lock reading(reading_, std::try_to_lock);
  if (!writing || !reading) return Step::contended;
  if (!host_) return Step::idle;
  if (pipe_) close_pipe();
  stragglers_.sweep();
  if (stragglers_.any()) {
    reactor_.wake(*this);
    return Step::idle;
  }
  std::exchange(host_, nullptr)->on_closed(true);
  return Step::worked;
}

void StreamLane::close_pipe() {
  {
    const std::lock_guard inbox(inbox_mutex_);
    writer_->take(inbox_messages_, inbox_transfers_);
  }
  try {  // Last words, such as why the rooms end, go out if there is space for them.
    writer_->drop_revoked();
    writer_->pump();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): then the peer has gone already.
  }
  writer_.reset();
  reader_->abandon();
  reader_.reset();
  const std::lock_guard lock(pipe_mutex_);
  reactor_.unwatch(pipe_->descriptor());
  pipe_.reset();
}

}  // namespace kvferry
