// How a link with a direct lane sends a transfer: directly, packed, or as one half of each kind.
#include <atomic>

#include "transport/link.hpp"
#include "transport/routing.hpp"

namespace kvferry {

using namespace link_messages;

Route Link::route_for(Transfer& transfer) {
  const TransferSpec& spec = transfer.spec;
  if (spec.answers != 0) return Route::packed;  // The reader has chosen.
  if (!packer_ || transfer.local().piece_count() < min_packed_runs ||
      !packer_->worth_trying(spec.direction)) {
    return Route::direct;
  }
  return choose_route(*spec.local, *spec.remote, pack_threshold_);
}

void Link::take(Route route, std::shared_ptr<Transfer> transfer) {
  if (route != Route::packed) return resolve(route, std::move(transfer), false);
  if (transfer->spec.direction == Direction::write) return packer_->submit(std::move(transfer));
  transfer->packed_read = true;
  tell(Read{transfer->id, *transfer->spec.remote, whereabouts_of(*transfer->spec.local)});
}

// A transfer is resolved whole before it is split, so that no byte moves if any is out of bounds.
void Link::resolve(Route route, std::shared_ptr<Transfer> transfer, bool asked) {
  const TransferId id = transfer->id;
  try {
    std::unique_lock lock(mutex_);
    if (std::vector<RegionId> unknown = remote_keys_.unknown(*transfer->spec.remote);
        !unknown.empty() && !asked) {
      lock.unlock();
      return describe(std::move(unknown), [this, route, id](const Outcome&, const auto&) {
        if (auto waiting = find(id)) resolve(route, std::move(waiting), true);
      });
    }
    remote_keys_.resolve(*transfer);
  } catch (const Error& error) {
    return on_ended(id, error.outcome());
  }
  if (route == Route::split) {
    const TransferSpec& spec = transfer->spec;
    return send_in_halves(transfer, split(*spec.local, *spec.remote, pack_threshold_), true);
  }
  transfer->local().pin();
  direct_->submit(std::move(transfer));
}

// Each half is a transfer of its own, which holds the whole until its memory is free. The target keeps
// nothing between the two: it answers each, and hears the mark from us once both have landed.
void Link::send_in_halves(const std::shared_ptr<Transfer>& whole, Halves halves, bool by_size) {
  struct Split {
    std::shared_ptr<Transfer> whole;
    Halves halves;
    std::atomic<int> unlanded = 2;
  };
  const TransferSpec& spec = whole->spec;
  const auto shared = std::make_shared<Split>();
  shared->whole = whole;
  shared->halves = std::move(halves);
  const auto done = [this, shared](Outcome outcome) {
    if (!outcome.landed()) return on_ended(shared->whole->id, std::move(outcome));
    if (--shared->unlanded == 0) on_halves_landed(*shared->whole);
  };
  Mark mark = spec.mark;
  mark.chunk = half_chunk;
  const auto admit_half = [&](const Sides& sides) {
    return admit({.direction = spec.direction,
                  .local = &sides.local,
                  .remote = &sides.remote,
                  .mark = mark,
                  .done = done});
  };
  const std::shared_ptr<Transfer> large = admit_half(shared->halves.large);
  const std::shared_ptr<Transfer> small = admit_half(shared->halves.small);

  std::unique_lock lock(mutex_);
  const bool wanted = large && small && transfers_.contains(whole->id);
  if (wanted) whole->halves = {large->id, small->id};
  lock.unlock();
  if (wanted) {
    large->checked = small->checked = true;
    by_size ? take(Route::direct, large) : route(large);
    by_size ? take(Route::packed, small) : route(small);
    return;
  }
  for (const auto& half : {large, small}) {
    if (half) on_ended(half->id, Access::revoked_outcome());
  }
}

void Link::on_halves_landed(Transfer& whole) {
  const TransferSpec& spec = whole.spec;
  if (spec.direction == Direction::read || !spec.mark.matters()) return on_ended(whole.id, {});
  if (find(whole.id)) tell(HalvesLanded{whole.id, spec.mark, whole.local().bytes()});
}

void Link::on_no_ring(std::shared_ptr<Transfer> transfer) {
  if (transfer->path == Path::staged) return route_by_pipe(std::move(transfer));
  if (transfer->spec.answers == 0) return take(Route::direct, std::move(transfer));
  tell(ReadDirectly{transfer->spec.answers});
  on_ended(transfer->id, {});
}

Packer& Link::packer() {
  if (!packer_) throw_broken_protocol();
  return *packer_;
}

void Link::on(RingWanted& /*request*/) { packer().on_wanted(); }
void Link::on(RingOffer& offer) { packer().on_offered(offer); }
void Link::on(RingReturned& /*news*/) { packer().on_returned(); }

void Link::on(ReadDirectly& refusal) {
  packer().on_read_refused();
  std::shared_ptr<Transfer> read = find_read(refusal.transfer);
  if (read && read->packed_read.exchange(false)) take(Route::direct, std::move(read));
}

void Link::on(HalvesLanded& landed) {
  if (landed.mark.note.size() > Mark::max_note_bytes) throw_broken_protocol();
  on_arrival({landed.transfer, std::move(landed.mark), landed.bytes});
}

}  // namespace kvferry
