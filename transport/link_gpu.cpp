// How a link sends a transfer that has GPU memory at either end: pulled, by GPUDirect, or staged.
#include <fmt/core.h>

#include <algorithm>

#include "support/log.hpp"
#include "support/text.hpp"
#include "transport/cuda/borrower.hpp"
#include "transport/cuda/lender.hpp"
#include "transport/link.hpp"

namespace kvferry {
namespace {

using namespace link_messages;

// For each field, the GPU that could pull it, or `host_place` if either end is not on one.
std::vector<Place> pullers_of(const TransferSpec& spec) {
  std::vector<Place> pullers;
  for (std::size_t field = 0; field < std::min(spec.local->fields.size(), spec.remote->fields.size());
       ++field) {
    const Place here = whereabouts_of(spec.local->fields[field].region).place;
    const Place there = whereabouts_of(spec.remote->fields[field].region).place;
    const Place destination = spec.direction == Direction::write ? there : here;
    pullers.push_back(here == host_place || there == host_place ? host_place : destination);
  }
  return pullers;
}

bool all_on_gpus(const Pieces& side) {
  return std::ranges::none_of(side.fields, [](const Pieces::Field& field) {
    return whereabouts_of(field.region).place == host_place;
  });
}

}  // namespace

GpuPolicy gpu_policy_for(Transport ours, std::string_view theirs) {
  const auto count = [&](Transport asked) {
    return (ours == asked ? 1 : 0) + (theirs == to_string(asked) ? 1 : 0);
  };
  const bool both_allow = count(Transport::cuda) + count(Transport::automatic) == 2;
  if (count(Transport::cuda) == 0) return both_allow ? GpuPolicy::allowed : GpuPolicy::off;
  if (both_allow) return GpuPolicy::required;
  throw Error(Status::unavailable,
              fmt::format("one side asked for {} and the other for {}", to_string(ours), printable(theirs)));
}

void Link::open_gpu_peering(const Connection& connection) {
  gpu_policy_ = connection.gpu_policy;
  same_host_ = connection.transport == Transport::shm;
  if (gpu_policy_ == GpuPolicy::off) return;
  const auto tell_peer = [weak = weak_from_this()](const GpuMessage& message) {
    if (const auto link = weak.lock()) link->tell(message);
  };
  const auto with_loans = [weak = weak_from_this()](auto use) {
    const auto link = weak.lock();
    if (!link) return;
    bool worked = false;
    link->messages_->with_pipe([&](Pipe& pipe) { worked = pipe.loans() != nullptr && use(*pipe.loans()); });
    if (!worked) link->close({Status::failed, "a socket for sharing GPU memory did not get through"});
  };
  const auto pass = [with_loans](const Descriptor& socket) {
    with_loans([&](Loans& loans) { return loans.pass(socket); });
  };
  const auto take_passed = [with_loans] {
    Descriptor socket;
    with_loans([&](Loans& loans) { return static_cast<bool>(socket = loans.take_passed()); });
    return socket;
  };
  const cuda::Peering peering{context_.stations, context_.chores, peer_, same_host_, tell_peer, pass,
                              take_passed};
  lender_ = std::make_shared<cuda::Lender>(peering);
  borrower_ = std::make_shared<cuda::Borrower>(peering);
}

void Link::route_gpu(std::shared_ptr<Transfer> transfer, const Whereabouts& there) {
  const TransferSpec& spec = transfer->spec;
  transfer->path = Path::staged;
  if (lender_ && (same_host_ || gpu_policy_ == GpuPolicy::required)) {
    const std::vector<Place> pullers = pullers_of(spec);
    if (std::ranges::adjacent_find(pullers, std::not_equal_to()) != pullers.end()) {
      // So that no byte moves if any is out of bounds.
      if (!transfer->checked) return ask_to_check(*transfer);
      Halves halves = split_by_field(*spec.local, *spec.remote,
                                     [&](std::size_t field) { return pullers[field] == pullers[0]; });
      return send_in_halves(transfer, std::move(halves), false);
    }
  }
  const bool lends =
      lender_ && spec.direction == Direction::write && there.place >= 0 && all_on_gpus(*spec.local);
  lends ? lend(std::move(transfer), there) : route_unlent(std::move(transfer), there);
}

void Link::route_unlent(std::shared_ptr<Transfer> transfer, const Whereabouts& there) {
  const TransferSpec& spec = transfer->spec;
  if (!direct_) return route_by_pipe(std::move(transfer));

  if (there.hidden_from_nic || whereabouts_of(*spec.local).hidden_from_nic) {
    const bool packs = packer_ && spec.direction == Direction::write;
    return packs ? packer_->submit(std::move(transfer)) : route_by_pipe(std::move(transfer));
  }
  // A NIC would reach the old pages of a range that was remapped, and only its owner can tell.
  if (there.remappable && spec.answers == 0 && !transfer->checked) return ask_to_check(*transfer);
  transfer->path = Path::any;
  route_on(std::move(transfer));
}

void Link::lend(std::shared_ptr<Transfer> transfer, const Whereabouts& there) {
  const auto retry = [weak = weak_from_this(), id = transfer->id, there](const Outcome& answer) {
    const auto link = weak.lock();
    std::shared_ptr<Transfer> waiting = link ? link->find(id) : nullptr;
    if (!waiting) return;
    answer.landed() ? link->lend(std::move(waiting), there)
                    : link->on_not_lent(std::move(waiting), there, answer);
  };
  const std::optional<Outcome> mapped = lender_->share(transfer->local(), there.place, retry);
  if (!mapped) return;
  if (!mapped->landed()) return on_not_lent(std::move(transfer), there, *mapped);
  if (!pulls_.exchange(true)) log::info("link with {} uses cuda for GPU memory", peer_);
  transfer->path = Path::pulled;
  route_by_pipe(std::move(transfer));
}

void Link::on_not_lent(std::shared_ptr<Transfer> transfer, const Whereabouts& there, const Outcome& cause) {
  if (transfer->local().revoked()) {
    on_ended(transfer->id, Access::revoked_outcome());
  } else if (gpu_policy_ == GpuPolicy::required) {
    on_ended(transfer->id, {cause.status == Status::out_of_bounds ? cause.status : Status::unavailable,
                            fmt::format("the cuda transport cannot reach {}: {}", peer_, cause.reason)});
  } else {
    if (!told_of_staging_.exchange(true)) {
      log::at(same_host_ ? log::Level::warning : log::Level::info, "link with {} uses {} for GPU memory ({})",
              peer_, to_string(transport()), cause.reason);
    }
    route_unlent(std::move(transfer), there);
  }
}

void Link::ask_to_check(Transfer& transfer) {
  const Pieces& remote = *transfer.spec.remote;
  try {
    tell(Check{transfer.id, transfer.spec.mark.window,
               remote.spans.size() > Parts::max_spans ? Parts::outline(remote) : remote});
  } catch (const Error& error) {
    on_ended(transfer.id, error.outcome());
  }
}

void Link::on(Check& request) {
  try {
    const Access allowed(context_.registry, request.pieces, request.window, id_);
  } catch (const Error& error) {
    if (error.status() == Status::out_of_bounds) context_.counters.refused_transfers.add();
    return tell(Answer{request.transfer, error.outcome()});
  }
  tell(Checked{request.transfer});
}

void Link::on(Checked& reply) {
  std::shared_ptr<Transfer> transfer = find(reply.transfer);
  if (transfer && !transfer->checked.exchange(true)) route(std::move(transfer));
}

void Link::expect_gpu_peering() const {
  if (!lender_) throw_broken_protocol();
}

std::unique_ptr<Pull> Link::borrow_from_gpu(const Pieces& source, Access& destination) {
  expect_gpu_peering();
  pulls_ = true;
  return borrower_->borrow(source, destination);
}

void Link::on_pulled(TransferId transfer) { tell(Pulled{transfer}); }

void Link::on(Pulled& news) {
  const std::shared_ptr<Transfer> lent = find(news.transfer);
  if (!lent) return;
  if (lent->local().revoked()) return on_ended(lent->id, Access::revoked_outcome());
  tell(StillHeld{lent->id, lent->spec.answers, lent->spec.mark, lent->local().bytes()});
}

void Link::on(StillHeld& held) {
  expect_gpu_peering();
  if (held.mark.note.size() > Mark::max_note_bytes) throw_broken_protocol();
  on_arrival({held.transfer, std::move(held.mark), held.bytes});
  if (find_read(held.answers)) on_ended(held.answers, {});
}

void Link::on(GpuMessage& message) {
  expect_gpu_peering();
  std::visit(
      [this](auto& content) {
        if constexpr (requires { lender_->on(content); }) {
          lender_->on(content);
        } else {
          borrower_->on(content);
        }
      },
      message);
}

void Link::flush_gpu_writes(Outcome* arrived) {
  if (!direct_) return;
  Outcome flushed = context_.stations.flush_nic_writes();
  if (flushed.landed()) return;
  log::write(log::Level::warning, flushed.reason);
  if (arrived != nullptr && arrived->landed()) *arrived = std::move(flushed);
}

}  // namespace kvferry
