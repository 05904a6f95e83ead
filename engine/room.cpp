#include "kvferry/room.hpp"

#include "engine/receiving_side.hpp"
#include "engine/sending_side.hpp"

namespace kvferry {

RoomSender::RoomSender(Engine& engine, const SenderConfig& config)
    : side_(SendingSide::open(engine.core(), config)) {}
RoomSender::~RoomSender() { close(); }
void RoomSender::close() { side_->close({Status::cancelled, "the sender was closed"}); }

bool RoomSender::begin(RoomId room) { return side_->begin(room); }
void RoomSender::fail(RoomId room, std::string reason) { side_->fail(room, std::move(reason)); }
std::vector<Concluded> RoomSender::concluded() { return side_->concluded(); }
bool RoomSender::wait(std::chrono::milliseconds timeout) { return side_->wait(timeout); }
int RoomSender::descriptor() { return side_->descriptor(); }
std::vector<OpenRoom> RoomSender::open_rooms() const { return side_->open_rooms(); }

RoomReceiver::RoomReceiver(std::shared_ptr<ReceivingSide> side) : side_(std::move(side)) {}
RoomReceiver::~RoomReceiver() { close(); }
void RoomReceiver::close() { side_->close({Status::cancelled, "the receiver was closed"}); }

Poll RoomReceiver::poll() { return side_->poll(); }
bool RoomReceiver::wait(std::chrono::milliseconds timeout) { return side_->wait(timeout); }
int RoomReceiver::descriptor() { return side_->descriptor(); }

void RoomReceiver::cancel(RequestId request) {
  side_->apply([&](auto now) {
    side_->intake().fail(request, {Status::cancelled, "the receiver cancelled the request"}, now);
  });
}

std::vector<OpenRoom> RoomReceiver::open_rooms() const {
  return side_->apply([&](auto) { return side_->intake().rooms().open_rooms(); });
}

}  // namespace kvferry
