#include "kvferry/kv.hpp"

#include "control/kv_intake.hpp"
#include "control/kv_plan.hpp"
#include "engine/receiving_side.hpp"
#include "engine/sending_side.hpp"

namespace kvferry {

KvSender::KvSender(Engine& engine, const KvSenderConfig& config)
    : KvSender(engine, config, std::make_shared<const KvLayout>(control::checked(config.layout))) {}

KvSender::KvSender(Engine& engine, const KvSenderConfig& config, std::shared_ptr<const KvLayout> layout)
    : RoomSender(engine, {config.bootstrap, config.node, layout->tp_size, layout->tp_rank, config.dp_size,
                          config.dp_rank, layout->model, layout->pp_size, layout->pp_rank}),
      layout_(std::move(layout)) {}

void KvSender::send(const KvChunk& chunk) {
  side_->send(chunk.room, control::plan_kv(layout_, chunk), chunk.ready);
}

KvReceiver::KvReceiver(Engine& engine, const KvLayout& layout)
    : RoomReceiver(ReceivingSide::open<control::KvIntake>(engine.core(), layout)),
      intake_(static_cast<control::KvIntake&>(side_->intake())) {}

void KvReceiver::stage(RequestId id, const KvRequest& request) {
  bootstrap::parse_url(request.bootstrap);
  side_->apply([&](auto now) { intake_.stage(id, request, now); });
}

void KvReceiver::grant(RequestId id, const KvPages& pages) {
  side_->apply([&](auto now) { intake_.grant(id, pages, now); });
}

KvSettled KvReceiver::settle(const Poll& agreed) {
  return side_->apply([&](auto now) { return intake_.settle(agreed, now); });
}

}  // namespace kvferry
