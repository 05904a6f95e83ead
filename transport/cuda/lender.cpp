#include "transport/cuda/lender.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

namespace kvferry::cuda {
namespace {

using namespace link_messages;

// A refusal's cause may pass, as a lack of memory or descriptors does, but each offer costs a round trip.
constexpr std::chrono::seconds refusal_lifetime{1};

std::pair<Descriptor, Descriptor> socket_pair() {
  constexpr std::string_view what = "make a socket for sharing GPU memory";
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) throw_errno(what);
  return {Descriptor(ends[0], what), Descriptor(ends[1], what)};
}

// Within a host, FABRIC comes last, because the peer may have no IMEX channel.
std::optional<HandleKind> kind_for(const MemoryFacts& facts, bool same_host) {
  const std::vector<HandleKind>& kinds = facts.handle_kinds;
  if (same_host && !kinds.empty()) return kinds.back();
  if (std::ranges::count(kinds, HandleKind::fabric) > 0) return HandleKind::fabric;
  return std::nullopt;
}

}  // namespace

std::optional<Outcome> Lender::share(Access& source, Place gpu, Retry retry) {
  const auto entered = source.enter();
  if (!entered) return Access::revoked_outcome();
  const std::lock_guard lock(mutex_);
  if (closed_) return std::nullopt;
  Offer* unanswered = nullptr;
  try {
    for (std::size_t field = 0; field < source.pieces().fields.size(); ++field) {
      Offer& offer = offer_of(source.region(field), gpu);
      if (!offer.answer) unanswered = &offer;
      if (offer.answer && !offer.answer->landed()) return offer.answer;
    }
  } catch (const Error& error) {
    return error.outcome();
  }
  if (unanswered == nullptr) return Outcome();
  unanswered->waiting.push_back(std::move(retry));
  return std::nullopt;
}

Lender::Offer& Lender::offer_of(const RegionRecord& region, Place gpu) {
  Loan& loan = loans_[region.id];
  if (const auto found = loan.offers.find(gpu); found != loan.offers.end()) {
    const std::optional<Clock::time_point>& expiry = found->second.expiry;
    if (!expiry || Clock::now() < *expiry) return found->second;
    loan.offers.erase(found);
  }
  const MemoryFacts& facts = region.device->facts();
  const std::optional<HandleKind> kind = kind_for(facts, peering_.same_host);
  if (!kind && !peering_.same_host) {
    Offer& refused = loan.offers[gpu];
    refused.answer = {Status::unavailable,
                      "between hosts, GPU memory has to be allocated with FABRIC handles"};
    return refused;
  }
  if (!facts.vmm && !loan.importer) {  // VMM pages stay alive for as long as anyone maps them.
    if (!lifeline_) {
      auto [ours, theirs] = socket_pair();
      lifeline_ = std::make_shared<const Descriptor>(std::move(ours));
      their_lifeline_ = std::move(theirs);
    }
    loan.importer = std::make_shared<Importer>();
    loan.importer->peer = peering_.peer;
    loan.importer->lifeline = lifeline_;
    region.device->add_importer(loan.importer);
  }
  const GpuOffer offer{.region = region.id,
                       .gpu = gpu,
                       .local_key = facts.vmm ? 0 : region.device->lend_locally(region.bytes)};
  peering_.chores.post(
      this, [self = shared_from_this(), offer, resident = region.device, bytes = region.bytes, kind] {
        try {
          self->send_offer(offer, *resident, bytes, kind);
        } catch (const Error& error) {
          self->on(GpuMapped{offer.region, offer.gpu, error.outcome()});
        }
      });
  return loan.offers[gpu];
}

bool Lender::still_lent(RegionId region) {
  const std::lock_guard lock(mutex_);
  return loans_.contains(region);
}

void Lender::send_offer(GpuOffer offer, const Resident& resident, std::span<const std::byte> bytes,
                        std::optional<HandleKind> kind) {
  if (!still_lent(offer.region)) return;
  std::optional<GpuExport> exported;
  if (kind) offer.description = exported.emplace(bytes, *kind).description();
  resident.check(resident.facts().blocks);

  // Never with the lifeline, which the peer would take for the next socket if this one could not be made.
  if (kind == HandleKind::posix_descriptor) return send_descriptors(exported.value(), offer);

  std::unique_lock lock(mutex_);
  const Descriptor lifeline = std::move(their_lifeline_);
  lock.unlock();
  if (lifeline) peering_.pass(lifeline);
  offer.with_lifeline = static_cast<bool>(lifeline);
  peering_.tell(offer);
}

// Each offer has a socket of its own, so one that fails half-way leaves nothing in the way of the next.
void Lender::send_descriptors(const GpuExport& exported, const GpuOffer& offer) {
  auto [ours, theirs] = socket_pair();
  const auto socket = std::make_shared<const Descriptor>(std::move(ours));
  {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    busy_socket_ = socket;
  }
  peering_.pass(std::exchange(theirs, {}));
  peering_.tell(offer);
  try {
    exported.send_descriptors(socket->get());
  } catch (const Error& error) {
    if (error.status() != Status::peer_lost) throw;  // Otherwise the peer's answer has the reason.
  }
  pollfd closed{socket->get(), POLLRDHUP, 0};  // One offer at a time keeps few descriptors in flight.
  poll(&closed, 1, -1);
}

void Lender::on(const GpuMapped& answer) {
  std::unique_lock lock(mutex_);
  const auto loan = loans_.find(answer.region);
  if (loan == loans_.end()) return;
  const auto offer = loan->second.offers.find(answer.gpu);
  if (offer == loan->second.offers.end() || offer->second.answer) return;
  offer->second.answer = answer.outcome;
  if (!answer.outcome.landed()) {  // With no region on that GPU, the transfer has no other way either.
    const bool too_early = answer.outcome.status == Status::out_of_bounds;
    offer->second.expiry = too_early ? Clock::now() : Clock::now() + refusal_lifetime;
  }
  const auto waiting = std::exchange(offer->second.waiting, {});
  lock.unlock();
  for (const auto& retry : waiting) retry(answer.outcome);
}

void Lender::withdraw(RegionId region) {
  std::unique_lock lock(mutex_);
  const auto loan = loans_.extract(region);
  if (!loan) return;
  if (loan.mapped().importer) withdrawn_.emplace(region, loan.mapped().importer);
  lock.unlock();
  // Behind the offer, if that has yet to go.
  peering_.chores.post(this,
                       [self = shared_from_this(), region] { self->peering_.tell(GpuWithdrawn{region}); });
  for (const auto& [gpu, offer] : loan.mapped().offers) {
    for (const auto& retry : offer.waiting) retry(Access::revoked_outcome());
  }
}

void Lender::on(const GpuUnmapped& answer) {
  const std::lock_guard lock(mutex_);
  if (const auto importer = withdrawn_.extract(answer.region)) importer.mapped()->closed = true;
}

void Lender::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  loans_.clear();
  if (their_lifeline_) shutdown(their_lifeline_.get(), SHUT_RDWR);  // A forked child may have a copy.
  their_lifeline_ = {};
  if (const auto socket = busy_socket_.lock()) shutdown(socket->get(), SHUT_RDWR);
}

}  // namespace kvferry::cuda
