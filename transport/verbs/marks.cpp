#include "transport/verbs/marks.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <new>

#include "kvferry/detail/wire.hpp"

namespace kvferry::verbs {
namespace {

static_assert(wire::Plain<MarkHeader>);

void require(bool condition) {
  if (!condition) throw Error(Status::mismatch, "the peer sent a malformed end mark");
}

}  // namespace

Mailbox::Mailbox(const Queues& queues)
    : incoming_(queues.depths().receive), outgoing_((incoming_ + 4) / 4), memory_(nullptr, std::free) {
  // Whole pages, because fork protection takes registered pages away from a child.
  const auto page = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  const std::size_t size = (queues.count() * (incoming_ + outgoing_) * slot_bytes + page - 1) / page * page;
  memory_.reset(static_cast<std::byte*>(std::aligned_alloc(page, size)));
  if (!memory_) throw std::bad_alloc();
  registration_ = queues.port().device->register_private({memory_.get(), size});
}

std::byte* Mailbox::at(std::size_t queue, std::size_t slot) const {
  return memory_.get() + (queue * (incoming_ + outgoing_) + slot) * slot_bytes;
}

ibv_sge Mailbox::write(std::size_t queue, std::size_t slot, MarkHeader header, std::string_view note) {
  std::byte* const message = at(queue, incoming_ + slot);
  const std::size_t note_bytes =
      note.copy(reinterpret_cast<char*>(message + sizeof header), Mark::max_note_bytes);
  header.note_bytes = static_cast<std::uint16_t>(note_bytes);
  std::memcpy(message, &header, sizeof header);
  return {reinterpret_cast<std::uint64_t>(message), static_cast<std::uint32_t>(sizeof header + note_bytes),
          registration_->lkey};
}

ibv_sge Mailbox::incoming(std::size_t queue, std::size_t slot) const {
  return {reinterpret_cast<std::uint64_t>(at(queue, slot)), slot_bytes, registration_->lkey};
}

std::span<const std::byte> Mailbox::read(std::size_t queue, std::size_t slot, std::size_t size) const {
  return {at(queue, slot), std::min(size, slot_bytes)};
}

std::optional<Arrival> MarkCollector::add(std::span<const std::byte> message) {
  const auto header = wire::decode<MarkHeader>(message);
  require(message.size() == sizeof header + header.note_bytes && header.note_bytes <= Mark::max_note_bytes);
  require(header.bytes > 0 && header.bytes <= header.total && header.last <= 1);
  std::string note(reinterpret_cast<const char*>(message.data() + sizeof header), header.note_bytes);
  Arrival part{
      header.transfer, {header.window, header.chunk, header.last != 0, std::move(note)}, header.bytes};

  const auto found = partial_.find(header.transfer);
  if (found == partial_.end()) {
    if (header.bytes == header.total) return part;
    require(partial_.size() < max_partial);
    partial_.emplace(header.transfer, Partial{std::move(part), header.total});
    return std::nullopt;
  }

  auto& [sum, total] = found->second;
  require(header.total == total && header.bytes <= total - sum.bytes && part.mark.window == sum.mark.window &&
          part.mark.chunk == sum.mark.chunk && part.mark.last == sum.mark.last);
  if (!part.mark.note.empty()) {
    require(sum.mark.note.empty());
    sum.mark.note = std::move(part.mark.note);
  }
  sum.bytes += header.bytes;
  if (sum.bytes < total) return std::nullopt;
  return std::move(partial_.extract(found).mapped().arrival);
}

}  // namespace kvferry::verbs
