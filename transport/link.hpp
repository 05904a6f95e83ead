// The path to one peer: write, read, message and fence, over any transport.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <unordered_set>

#include "kvferry/config.hpp"
#include "support/counters.hpp"
#include "transport/link_messages.hpp"
#include "transport/packer.hpp"
#include "transport/remote_keys.hpp"
#include "transport/routing.hpp"
#include "transport/stream_lane.hpp"

namespace kvferry {

class Link;

namespace cuda {
class Borrower;
class Chores;
class Lender;
class Stations;
}  // namespace cuda

/// Whether GPUs pull from each other over a link.
enum class GpuPolicy : std::uint8_t { off, allowed, required };
/// From what each side asked for. Throws Error if that is cuda on one, and another by name on the other.
GpuPolicy gpu_policy_for(Transport ours, std::string_view theirs);

/// Called on any thread, with no mutex held.
class LinkUser {
 public:
  LinkUser() = default;
  LinkUser(const LinkUser&) = delete;
  LinkUser& operator=(const LinkUser&) = delete;
  virtual ~LinkUser() = default;

  /// May throw Error, which closes the link.
  virtual void on_message(Link& link, std::span<const std::byte> message) = 0;
  /// A write whose mark matters has landed or was refused. The result, if any, is what its writer is told.
  virtual std::optional<Outcome> on_arrival(Link& link, const Arrival& arrival) = 0;
  /// The last call for a link that was open. `fenced` says that nothing from it can still land.
  virtual void on_closed(Link& link, const Outcome& cause, bool fenced) = 0;
};

/// What a finished handshake leaves.
struct Connection {
  Transport transport = Transport::automatic;
  std::unique_ptr<Pipe> messages{};
  std::unique_ptr<Pipe> bulk{};          ///< Either this
  std::shared_ptr<DirectLane> direct{};  ///< or this.
  std::size_t peer_port = 0;             ///< Of the peer's fabric.
  std::shared_ptr<Staging> staging{};    ///< The direct lane's, if both ends pack.
  std::uint64_t pack_threshold = 0;
  GpuPolicy gpu_policy = GpuPolicy::off;
};

/// Any thread may call anything, but with no mutex held, because callbacks can run inside the call.
class Link final : public StreamHost, public std::enable_shared_from_this<Link> {
 public:
  struct Context {
    Reactor& reactor;
    Registry& registry;
    Counters& counters;
    LinkUser& user;
    std::chrono::milliseconds silence;
    cuda::Stations& stations;
    cuda::Chores& chores;
  };

  static constexpr std::size_t max_open_transfers = 1 << 18;

  /// The link starts out connecting, and holds transfers until open() or close().
  Link(const Context& context, LinkId id, std::string peer)
      : context_(context), id_(id), peer_(std::move(peer)) {}

  void open(Connection connection);
  /// Fails every open transfer with `cause`, and starts the fence. The first cause counts.
  void close(const Outcome& cause);
  /// Calls back once the link is open (with `landed`), or with the reason why it never will be or no longer
  /// is.
  void when_open(std::function<void(const Outcome&)> callback);

  void submit(TransferSpec spec);
  /// Ends the writes into one of the peer's windows, and keeps the link. Each `done` follows when its memory
  /// is free.
  void stop_writes(WindowId window, const Outcome& outcome);
  /// Messages arrive in order, or the link closes. Dropped unless the link is open.
  void send(std::span<const std::byte> message);
  /// Asks the open link's peer about `regions`, or about all of them for an empty list.
  using Described = std::function<void(const Outcome&, std::vector<RegionFacts>)>;
  void describe(std::vector<RegionId> regions, Described callback);
  void on_region_removed(RegionId region);

  /// Work is open that the link does not know of, so a silent peer is a lost one. Lasts for one tick.
  void expect_life() { life_expected_ = true; }
  void tick(Clock::time_point now);

  [[nodiscard]] LinkId id() const { return id_; }
  [[nodiscard]] const std::string& peer() const { return peer_; }
  /// `automatic` until it is open.
  [[nodiscard]] Transport transport() const { return transport_; }
  [[nodiscard]] Transport gpu_transport() const { return pulls_ ? Transport::cuda : transport(); }
  /// The peer's writes land without our CPU, so closing a window does not stop them.
  [[nodiscard]] bool direct() const { return transport_ == Transport::verbs; }
  [[nodiscard]] bool closing() const { return state_ == State::closing; }
  [[nodiscard]] bool closed() const { return closed_.is_set(); }
  void wait_until_closed() { closed_.sleep_until(Clock::time_point::max()); }

  void on_frame(FrameKind kind, std::span<const std::byte> body) override;
  std::shared_ptr<Transfer> find_read(TransferId transfer) override;
  std::unique_ptr<Pull> borrow_from_gpu(const Pieces& source, Access& destination) override;
  void on_pulled(TransferId transfer) override;
  void on_arrival(Arrival arrival) override;
  void on_ended(TransferId transfer, Outcome outcome) override;
  void on_failure(Outcome cause) override { close(cause); }
  void on_closed(bool fenced) override;

 private:
  enum class State : std::uint8_t { connecting, open, closing };

  /// In the mark of one half of a split transfer, which the target's user does not hear of.
  static constexpr std::uint32_t half_chunk = ~std::uint32_t{0};

  /// Null if it has ended already, or has to wait for the link to open.
  std::shared_ptr<Transfer> admit(TransferSpec spec);
  void route(std::shared_ptr<Transfer> transfer);
  void route_on(std::shared_ptr<Transfer> transfer);
  void route_by_pipe(std::shared_ptr<Transfer> transfer);
  std::shared_ptr<Transfer> find(TransferId transfer);
  void tell(const link_messages::Message& message);
  void on(link_messages::Answer& answer);
  void on(link_messages::Read& read);
  void on(link_messages::Describe& request);
  void on(link_messages::Described& reply);
  void on(link_messages::RegionGone& gone);
  void on(link_messages::Heartbeat& heartbeat);
  void on_bulk_broken(Outcome cause);
  void check_life(bool work_open);

  // With a direct lane.
  Route route_for(Transfer& transfer);
  void take(Route route, std::shared_ptr<Transfer> transfer);
  void resolve(Route route, std::shared_ptr<Transfer> transfer, bool asked);
  /// Unless `by_size`, each half is routed afresh.
  void send_in_halves(const std::shared_ptr<Transfer>& whole, Halves halves, bool by_size);
  void on_halves_landed(Transfer& whole);
  void on_no_ring(std::shared_ptr<Transfer> transfer);
  Packer& packer();
  void on(link_messages::RingWanted& request);
  void on(link_messages::RingOffer& offer);
  void on(link_messages::RingReturned& news);
  void on(link_messages::ReadDirectly& refusal);
  void on(link_messages::HalvesLanded& landed);

  // With GPU memory.
  void open_gpu_peering(const Connection& connection);
  void expect_gpu_peering() const;
  void route_gpu(std::shared_ptr<Transfer> transfer, const Whereabouts& there);
  void lend(std::shared_ptr<Transfer> transfer, const Whereabouts& there);
  void on_not_lent(std::shared_ptr<Transfer> transfer, const Whereabouts& there, const Outcome& cause);
  void route_unlent(std::shared_ptr<Transfer> transfer, const Whereabouts& there);
  void ask_to_check(Transfer& transfer);
  /// Makes what a NIC has written so far visible to kernels that are launched later, or else fails `arrived`.
  void flush_gpu_writes(Outcome* arrived = nullptr);
  void on(link_messages::Check& request);
  void on(link_messages::Checked& reply);
  void on(link_messages::Pulled& news);
  void on(link_messages::StillHeld& held);
  void on(link_messages::GpuMessage& message);

  const Context context_;
  const LinkId id_;
  const std::string peer_;

  // Set before the state leaves `connecting`, and never again.
  std::atomic<Transport> transport_ = Transport::automatic;
  std::shared_ptr<StreamLane> messages_;
  std::shared_ptr<StreamLane> bulk_;  // Beside a direct lane, it carries what is packed.
  std::shared_ptr<DirectLane> direct_;
  std::optional<Packer> packer_;
  std::uint64_t pack_threshold_ = 0;
  std::size_t peer_port_ = 0;
  GpuPolicy gpu_policy_ = GpuPolicy::off;
  bool same_host_ = false;
  std::shared_ptr<cuda::Lender> lender_;  // Null, like the next, if the policy is off.
  std::shared_ptr<cuda::Borrower> borrower_;

  std::mutex mutex_;
  std::atomic<State> state_ = State::connecting;
  Outcome cause_;
  Event closed_;
  int lanes_open_ = 0;
  bool fenced_ = true;
  std::vector<std::function<void(const Outcome&)>> awaiting_open_;
  TransferId last_transfer_ = 0;
  std::unordered_map<TransferId, std::shared_ptr<Transfer>> transfers_;
  std::uint64_t last_query_ = 0;
  std::unordered_map<std::uint64_t, Described> awaiting_description_;
  RemoteKeys remote_keys_;
  std::unordered_set<RegionId> described_;  // Ours, whose keys the peer may have kept.
  std::optional<Outcome> bulk_failure_;

  std::atomic<int> message_lane_holds_ = 1;  // One until close(), and one for each answer being made.
  std::atomic<bool> pulls_ = false;
  std::atomic<bool> told_of_staging_ = false;
  std::atomic<bool> heard_ = false;
  std::atomic<bool> life_expected_ = false;
  // The progress thread's own. Counted in ticks, so that our own pause is not held against the peer.
  long silent_ticks_ = 0;
  long ticks_since_bulk_failure_ = 0;
  std::atomic<long> ticks_since_bulk_use_ = 0;
};

}  // namespace kvferry
