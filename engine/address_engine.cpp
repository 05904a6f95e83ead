#include "kvferry/address_engine.hpp"

#include <unistd.h>

#include <map>
#include <mutex>
#include <shared_mutex>
#include <unordered_map>

#include "control/address_plan.hpp"
#include "control/require.hpp"
#include "engine/mooncake_settings.hpp"
#include "kvferry/engine.hpp"
#include "support/address.hpp"
#include "support/log.hpp"

namespace kvferry {
namespace {

using control::AddressRanges;
using control::require;
using Way = AddressEngine::Way;

// Past this many, what is known of peers is learnt again.
constexpr std::size_t max_known_peers = 4096;

std::string_view name_of(Way way) { return way == Way::write ? "a write to" : "a read from"; }

// Callers see only a return code, so this line is all that tells them why.
Outcome logged(std::string_view call, std::string_view subject, auto action) noexcept {
  Outcome outcome;
  try {
    outcome = action();
  } catch (const Error& error) {
    outcome = error.outcome();
  } catch (const std::exception& error) {
    outcome = {Status::failed, error.what()};
  }
  if (!outcome.landed())
    log::warning("{}{}{} failed: {}", call, subject.empty() ? "" : " ", subject, to_string(outcome));
  return outcome;
}

/// A peer, and its ranges when we last asked.
struct KnownPeer {
  Peer peer;
  AddressRanges ranges{};
  std::uint64_t first_address = 0;
};

struct Started {
  Way way = Way::write;
  std::string peer{};
  std::optional<Completion> completion{};  // Unset if there was nothing to move.
};

}  // namespace

class AddressEngine::Impl {
 public:
  explicit Impl(const EngineConfig& config) : timeout_(config.deadlines.transfer), engine_(config) {}

  [[nodiscard]] bool is_ours() const { return getpid() == process_; }
  [[nodiscard]] std::uint16_t port() const { return parse_address(engine_.address()).port; }

  void add(std::span<const std::uint64_t> addresses, std::span<const std::uint64_t> sizes) {
    require(addresses.size() == sizes.size(), "there are {} addresses and {} sizes", addresses.size(),
            sizes.size());
    // Pinning can take seconds, so it holds up only other registrations.
    const std::lock_guard lock(registering_);
    AddressRanges added;
    std::vector<Region> regions;
    for (std::size_t i = 0; i < addresses.size(); ++i) {
      require(sizes[i] > 0, "the range at {:#x} is empty", addresses[i]);
      for (const AddressRanges* ranges : {&ranges_, &added}) {
        if (const auto* other = ranges->find_overlap(addresses[i], sizes[i])) {
          throw Error(Status::duplicate, fmt::format("the {} bytes at {:#x} overlap the {} bytes at {:#x}",
                                                     sizes[i], addresses[i], other->size, other->address));
        }
      }
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      regions.push_back(engine_.register_memory(reinterpret_cast<void*>(addresses[i]), sizes[i]));
      added.add({addresses[i], sizes[i]});
    }
    for (Region& region : regions) keep(std::move(region));
  }

  std::uint64_t allocate(std::uint64_t size) {
    const std::lock_guard lock(registering_);
    return keep(engine_.allocate(size));
  }

  Outcome remove(std::span<const std::uint64_t> addresses) {
    Outcome outcome;
    const std::lock_guard lock(registering_);
    for (const std::uint64_t address : addresses) {
      const auto region = regions_.extract(address);  // Waits for transfers, so it outlives the next lock.
      if (!region) outcome = {Status::out_of_bounds, fmt::format("no range starts at {:#x}", address)};
      const std::lock_guard changing(ranges_mutex_);
      ranges_.remove(address);
    }
    return outcome;
  }

  // A peer that was lost is not tried again: it may be back as another process, with the same addresses.
  Outcome transfer(Way way, std::string_view session, const auto& pieces) {
    const std::uint64_t bytes = control::checked_bytes(pieces);
    if (bytes == 0) return {};
    const auto attempt = [&](const KnownPeer& known) {
      try {
        const Batch batch = plan(known, pieces);
        return way == Way::write ? known.peer.write(batch, limit(bytes))
                                 : known.peer.read(batch, limit(bytes));
      } catch (const Error& error) {
        return error.outcome();
      }
    };
    if (const auto known = remembered(session)) {
      if (Outcome outcome = attempt(*known); outcome.status != Status::out_of_bounds) return outcome;
    }
    return attempt(*learn(session));
  }

  // Nobody is there to try again, so it always starts from fresh ranges.
  Ticket start(Way way, std::string_view session, const AddressLists& pieces) {
    Started started{way, std::string(session)};
    if (const std::uint64_t bytes = control::checked_bytes(pieces); bytes > 0) {
      const auto known = learn(session);
      Batch batch = plan(*known, pieces);
      started.completion = way == Way::write ? known->peer.start_write(std::move(batch), limit(bytes))
                                             : known->peer.start_read(std::move(batch), limit(bytes));
    }
    const std::lock_guard lock(mutex_);
    started_.emplace(++last_ticket_, std::move(started));
    return last_ticket_;
  }

  std::optional<Started> take(Ticket ticket, bool only_if_ended) {
    const std::lock_guard lock(mutex_);
    const auto found = started_.find(ticket);
    require(found != started_.end(), "no open transfer has the id {}", ticket);
    const std::optional<Completion>& completion = found->second.completion;
    if (only_if_ended && completion && !completion->poll()) return std::nullopt;
    return std::move(started_.extract(found).mapped());
  }

  std::shared_ptr<const KnownPeer> learn(std::string_view session) {
    const auto known = std::make_shared<KnownPeer>(KnownPeer{engine_.peer(session_address(session))});
    for (const RemoteRegion& region : known->peer.regions()) {
      if (known->first_address == 0) known->first_address = region.address;
      known->ranges.add({region.address, region.size, region.id});
    }
    const std::lock_guard lock(mutex_);
    if (peers_.size() == max_known_peers) peers_.clear();
    peers_.insert_or_assign(std::string(session), known);
    return known;
  }

 private:
  std::uint64_t keep(Region region) {
    const auto address = reinterpret_cast<std::uint64_t>(region.data());
    const control::AddressRange range{address, region.size(), region.id()};
    regions_.insert_or_assign(address, std::move(region));
    const std::lock_guard changing(ranges_mutex_);
    ranges_.add(range);
    return address;
  }

  std::shared_ptr<const KnownPeer> remembered(std::string_view session) {
    const std::lock_guard lock(mutex_);
    const auto found = peers_.find(session);
    return found == peers_.end() ? nullptr : found->second;
  }

  Batch plan(const KnownPeer& known, const auto& pieces) {
    const std::shared_lock reading(ranges_mutex_);
    return control::plan_addresses({ranges_, known.ranges}, pieces);
  }

  [[nodiscard]] TransferOptions limit(std::uint64_t bytes) const {
    constexpr std::uint64_t bytes_per_millisecond = 1'000'000;
    return {.timeout = timeout_ + std::chrono::milliseconds(bytes / bytes_per_millisecond)};
  }

  const pid_t process_ = getpid();
  const std::chrono::milliseconds timeout_;
  std::mutex registering_;
  std::unordered_map<std::uint64_t, Region>
      regions_;  // Outlive the engine, which ends their transfers first.
  std::shared_mutex ranges_mutex_;
  AddressRanges ranges_;  // Changed under both locks, and so read under either.
  Engine engine_;

  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const KnownPeer>, std::less<>> peers_;
  Ticket last_ticket_ = 0;
  std::unordered_map<Ticket, Started> started_;
};

namespace {

std::optional<Outcome> finish(auto take) noexcept {
  std::optional<Started> started;
  Outcome taken = logged("asking after a transfer", "", [&] {
    started = take();
    return Outcome();
  });
  if (!taken.landed()) return taken;
  if (!started) return std::nullopt;
  return logged(name_of(started->way), started->peer,
                [&] { return started->completion ? started->completion->wait() : Outcome(); });
}

// For calls that give a number, or 0 on failure.
std::uint64_t logged_number(std::string_view call, std::string_view subject, auto action) noexcept {
  std::uint64_t number = 0;
  logged(call, subject, [&] {
    number = action();
    return Outcome();
  });
  return number;
}

}  // namespace

AddressEngine::AddressEngine() = default;
AddressEngine::~AddressEngine() = default;

AddressEngine::Impl& AddressEngine::opened() const {
  require(impl_ != nullptr, "the engine has not been initialised");
  require(impl_->is_ours(), "the engine belongs to the process that this one was forked from");
  return *impl_;
}

Outcome AddressEngine::open(const AddressEngineConfig& config) noexcept {
  return logged("starting an engine on", config.host, [&] {
    require(impl_ == nullptr, "it has been initialised before");
    impl_ = std::make_unique<Impl>(mooncake_settings(config));
    return Outcome();
  });
}

std::uint16_t AddressEngine::port() const noexcept { return impl_ ? impl_->port() : 0; }

Outcome AddressEngine::register_ranges(std::span<const std::uint64_t> addresses,
                                       std::span<const std::uint64_t> sizes) noexcept {
  return logged("registering memory", "", [&] {
    opened().add(addresses, sizes);
    return Outcome();
  });
}

Outcome AddressEngine::unregister_ranges(std::span<const std::uint64_t> addresses) noexcept {
  return logged("unregistering memory", "", [&] { return opened().remove(addresses); });
}

std::uint64_t AddressEngine::allocate(std::uint64_t size) noexcept {
  return logged_number("allocating memory", "", [&] { return opened().allocate(size); });
}

Outcome AddressEngine::transfer(Way way, std::string_view peer, const AddressLists& pieces) noexcept {
  return logged(name_of(way), peer, [&] { return opened().transfer(way, peer, pieces); });
}

Outcome AddressEngine::transfer(Way way, std::string_view peer, const AddressPages& pieces) noexcept {
  return logged(name_of(way), peer, [&] { return opened().transfer(way, peer, pieces); });
}

AddressEngine::Ticket AddressEngine::start(Way way, std::string_view peer,
                                           const AddressLists& pieces) noexcept {
  return logged_number(name_of(way), peer, [&] { return opened().start(way, peer, pieces); });
}

std::optional<Outcome> AddressEngine::poll(Ticket ticket) noexcept {
  return finish([&] { return opened().take(ticket, true); });
}

Outcome AddressEngine::wait(Ticket ticket) noexcept {
  return *finish([&] { return opened().take(ticket, false); });
}

Outcome AddressEngine::probe(std::string_view peer) noexcept {
  return logged("probing", peer, [&] {
    opened().learn(peer);
    return Outcome();
  });
}

std::uint64_t AddressEngine::first_address(std::string_view peer) noexcept {
  return logged_number("asking for the ranges of", peer, [&] { return opened().learn(peer)->first_address; });
}

Outcome AddressEngine::refuse(std::string_view call, std::string_view reason) noexcept {
  return logged(call, "", [&] { return Outcome{Status::invalid_argument, std::string(reason)}; });
}

}  // namespace kvferry
