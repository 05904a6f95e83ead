#include "kvferry/embedding.hpp"

#include "control/embedding_plan.hpp"
#include "engine/receiving_side.hpp"
#include "engine/sending_side.hpp"

namespace kvferry {

using control::EmbeddingIntake;

EmbeddingSender::EmbeddingSender(Engine& engine, const SenderConfig& config)
    : side_(SendingSide::open(engine.core(), config)) {}

EmbeddingSender::~EmbeddingSender() { side_->close({Status::cancelled, "the sender was closed"}); }

bool EmbeddingSender::begin(RoomId room) { return side_->begin(room); }

void EmbeddingSender::send(const EmbeddingChunk& chunk) {
  side_->send(chunk.room, control::plan_embedding(chunk, side_->config().model));
}

void EmbeddingSender::fail(RoomId room, std::string reason) { side_->fail(room, std::move(reason)); }
std::vector<Concluded> EmbeddingSender::concluded() { return side_->concluded(); }
bool EmbeddingSender::wait(std::chrono::milliseconds timeout) { return side_->wait(timeout); }
int EmbeddingSender::descriptor() { return side_->descriptor(); }

EmbeddingReceiver::EmbeddingReceiver(Engine& engine, const EmbeddingReceiverConfig& config)
    : side_(std::make_shared<ReceivingSide>(engine.core(), config)) {
  engine.core()->attach(side_);
}

EmbeddingReceiver::~EmbeddingReceiver() { side_->close({Status::cancelled, "the receiver was closed"}); }

void EmbeddingReceiver::stage(RequestId request, std::span<const EmbeddingItem> items) {
  side_->stage(request, items);
}

Poll EmbeddingReceiver::poll() { return side_->poll(); }

Settled EmbeddingReceiver::settle(const Poll& agreed) {
  return side_->with_intake([&](EmbeddingIntake& intake, auto now) { return intake.settle(agreed, now); });
}

void EmbeddingReceiver::release(std::span<const SlotId> slots) {
  side_->with_intake([&](EmbeddingIntake& intake, auto now) { intake.release(slots, now); });
}

std::vector<SlotId> EmbeddingReceiver::awaiting_release() const {
  return side_->with_intake([](EmbeddingIntake& intake, auto) { return intake.slots().awaiting_release(); });
}

void EmbeddingReceiver::cancel(RequestId request) {
  side_->with_intake([&](EmbeddingIntake& intake, auto now) {
    intake.fail(request, {Status::cancelled, "the receiver cancelled the request"}, now);
  });
}

SlotCounts EmbeddingReceiver::slots() const {
  return side_->with_intake([](EmbeddingIntake& intake, auto) { return intake.slots().counts(); });
}

bool EmbeddingReceiver::wait(std::chrono::milliseconds timeout) { return side_->wait(timeout); }
int EmbeddingReceiver::descriptor() { return side_->descriptor(); }

}  // namespace kvferry
