#include "kvferry/embedding.hpp"

#include "control/embedding_intake.hpp"
#include "control/embedding_plan.hpp"
#include "engine/receiving_side.hpp"
#include "engine/sending_side.hpp"

namespace kvferry {

EmbeddingSender::EmbeddingSender(Engine& engine, const SenderConfig& config) : RoomSender(engine, config) {}

void EmbeddingSender::send(const EmbeddingChunk& chunk) {
  side_->send(chunk.room, control::plan_embedding(chunk, side_->config().model), chunk.ready);
}

EmbeddingReceiver::EmbeddingReceiver(Engine& engine, const EmbeddingReceiverConfig& config)
    : RoomReceiver(ReceivingSide::open<control::EmbeddingIntake>(engine.core(), config)),
      intake_(static_cast<control::EmbeddingIntake&>(side_->intake())) {}

void EmbeddingReceiver::stage(RequestId request, std::span<const EmbeddingItem> items) {
  for (const EmbeddingItem& item : items) bootstrap::parse_url(item.bootstrap);
  side_->apply([&](auto now) { intake_.stage(request, items, now); });
}

Settled EmbeddingReceiver::settle(const Poll& agreed) {
  return side_->apply([&](auto now) { return intake_.settle(agreed, now); });
}

void EmbeddingReceiver::release(std::span<const SlotId> slots) {
  side_->apply([&](auto now) { intake_.release(slots, now); });
}

std::vector<SlotId> EmbeddingReceiver::awaiting_release() const {
  return side_->apply([&](auto) { return intake_.slots().awaiting_release(); });
}

SlotCounts EmbeddingReceiver::slots() const {
  return side_->apply([&](auto) { return intake_.slots().counts(); });
}

}  // namespace kvferry
