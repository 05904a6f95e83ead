#include "transport/verbs/queues.hpp"

#include <arpa/inet.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <utility>

#include "support/log.hpp"
#include "support/secret.hpp"

namespace kvferry::verbs {
namespace {

constexpr std::uint8_t retries = 6;                    // Soft-RoCE takes 7 to mean for ever.
constexpr std::uint8_t retry_for_ever = 7;             // While the peer has no receive posted.
constexpr std::uint8_t receiver_not_ready_delay = 12;  // 0.64 ms.

std::uint64_t work_id(WorkId::Kind kind, std::size_t queue, std::uint32_t slot = 0) {
  return std::bit_cast<std::uint64_t>(WorkId{kind, static_cast<std::uint16_t>(queue), slot});
}

// The queue pairs share one budget. Providers round a ring up to a power of two, some after adding an entry,
// and the drain needs another.
Queues::Depths depths_for(const Device& device, int queue_pairs) {
  const auto share = [&](unsigned total, unsigned least) {
    return std::min(std::bit_floor(std::max(total / static_cast<unsigned>(queue_pairs), least)),
                    static_cast<unsigned>(device.limits().max_qp_wr));
  };
  return {.send = share(256, 64) - 2, .receive = share(64, 8) - 1};
}

}  // namespace

WorkId id_of(const ibv_wc& completion) { return std::bit_cast<WorkId>(completion.wr_id); }

Chain::Chain() {
  for (std::size_t i = 0; i < capacity; ++i) {
    requests_[i].next = &requests_[i + 1];
    requests_[i].sg_list = &pieces_[i];
    requests_[i].num_sge = 1;
  }
}

Queues::Queues(Port port, VerbsConfig config, Watcher* watcher)
    : port_(std::move(port)),
      config_(std::move(config)),
      local_(local_endpoint(port_, config_)),
      depths_(depths_for(*port_.device, config_.queue_pairs)),
      max_message_(local_.max_message) {
  const Device& device = *port_.device;
  channel_ = own(api().create_comp_channel(device.context()), api().destroy_comp_channel);
  if (!channel_) device.fail("make a completion channel", errno);
  make_nonblocking(channel_->fd);
  // In the error state even unsignalled requests complete, so there is room for every entry.
  const int entries = config_.queue_pairs * static_cast<int>(depths_.send + 1 + depths_.receive) +
                      static_cast<int>(2 * staging_depth + 1);
  completions_ =
      own(api().create_cq(device.context(), entries, watcher, channel_.get(), 0), api().destroy_cq);
  if (!completions_) device.fail("make a completion queue", errno);
  for (int i = 0; i < config_.queue_pairs; ++i) local_.queue_pairs.push_back(add_pair(watcher, depths_));
  if (config_.pack_threshold > 0) local_.staging = add_pair(watcher, {staging_depth, staging_depth});
}

Endpoint::QueuePair Queues::add_pair(Watcher* watcher, Depths depths) {
  ibv_qp_init_attr shape{};
  shape.qp_context = watcher;
  shape.send_cq = shape.recv_cq = completions_.get();
  shape.cap.max_send_wr = depths.send + 1;
  shape.cap.max_recv_wr = depths.receive;
  shape.cap.max_send_sge = shape.cap.max_recv_sge = 1;
  shape.qp_type = IBV_QPT_RC;
  Owned<ibv_qp> pair = own(api().create_qp(port_.device->domain(), &shape), api().destroy_qp);
  if (!pair && errno == EOPNOTSUPP) {
    throw Error(Status::unavailable, fmt::format("{} has no reliable-connection (RC) support", port_.name()));
  }
  if (!pair) port_.device->fail("make a queue pair", errno);

  ibv_qp_attr attributes{};
  attributes.qp_state = IBV_QPS_INIT;
  attributes.pkey_index = static_cast<std::uint16_t>(config_.pkey_index);
  attributes.port_num = port_.number;
  attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  modify(*pair, attributes, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS, "set up a queue pair");
  pairs_.push_back(std::move(pair));
  // Random, so that a stray packet of an earlier connection with the same numbers does not fit.
  return {pairs_.back()->qp_num, static_cast<std::uint32_t>(random_number() & 0xffffffU)};
}

void Queues::modify(ibv_qp& pair, ibv_qp_attr& attributes, int mask, const char* what) const {
  // On RoCE the kernel looks up the peer's MAC address here, which can time out on a busy network.
  int error = ETIMEDOUT;
  for (int tries = 0; tries < 3 && error == ETIMEDOUT; ++tries) {
    error = api().modify_qp(&pair, &attributes, mask | IBV_QP_STATE);
  }
  if (error == ETIMEDOUT || error == ENETUNREACH || error == EHOSTUNREACH) {
    throw Error(Status::peer_lost,
                fmt::format("cannot {} on {} ({}): {}; the two ports may be on networks that "
                            "are not joined",
                            what, port_.name(), describe(local_), error_text(error)));
  }
  if (error != 0) port_.device->fail(what, error);
}

void Queues::connect(const Endpoint& peer) {
  local_.queue_pairs.resize(std::min(count(), peer.queue_pairs.size()));
  if (!peer.staging) local_.staging.reset();
  if (has_staging()) pairs_[staging()].swap(pairs_.back());
  pairs_.resize(count() + (has_staging() ? 1 : 0));
  max_message_ = std::min(max_message_, peer.max_message);

  ibv_qp_attr attributes{};
  attributes.ah_attr = path_between(port_, config_, local_, peer);
  attributes.path_mtu = std::min(local_.mtu, peer.mtu);
  attributes.max_dest_rd_atomic = local_.reads_served;
  attributes.min_rnr_timer = receiver_not_ready_delay;
  attributes.max_rd_atomic =
      static_cast<std::uint8_t>(std::min<int>(port_.device->limits().max_qp_init_rd_atom, peer.reads_served));
  attributes.timeout = static_cast<std::uint8_t>(config_.ack_timeout);
  attributes.retry_cnt = retries;
  attributes.rnr_retry = retry_for_ever;
  for (std::size_t i = 0; i < pairs_.size(); ++i) {
    const auto pair_of = [&](const Endpoint& end) { return i < count() ? end.queue_pairs[i] : *end.staging; };
    attributes.qp_state = IBV_QPS_RTR;
    attributes.dest_qp_num = pair_of(peer).number;
    attributes.rq_psn = pair_of(peer).first_packet;
    modify(*pairs_[i], attributes,
           IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
               IBV_QP_MIN_RNR_TIMER,
           "connect a queue pair");
    attributes.qp_state = IBV_QPS_RTS;
    attributes.sq_psn = pair_of(local_).first_packet;
    modify(*pairs_[i], attributes,
           IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC,
           "start a queue pair");
  }
  log::info("{} ({}) is connected to a peer ({}) by {} queue pairs with MTU {}", port_.name(),
            describe(local_), describe(peer), count(), 128 << attributes.path_mtu);
}

bool Queues::probe() {
  if (!std::exchange(probing_, true)) {
    for (std::size_t queue = 0; queue < pairs_.size(); ++queue) post_empty_write(queue, WorkId::Kind::probe);
  }
  for (const ibv_wc& completion : poll_device()) {
    check(completion);
    if (id_of(completion).kind == WorkId::Kind::probe) {
      ++probed_;
    } else {
      early_.push_back(completion);
    }
  }
  return probed_ == pairs_.size();
}

void Queues::post(std::size_t queue, Chain& chain) {
  const std::size_t size = std::exchange(chain.size_, 0);
  ibv_send_wr& last = chain.requests_[size - 1];
  last.wr_id = work_id(WorkId::Kind::chain, queue);
  last.send_flags = IBV_SEND_SIGNALED;
  last.next = nullptr;
  ibv_send_wr* refused = nullptr;
  const int error = ibv_post_send(pairs_[queue].get(), chain.requests_.data(), &refused);
  last.send_flags = 0;
  last.next = &chain.requests_[size];
  check_posted(error);
}

void Queues::post_staged(WorkId::Kind kind, ibv_sge local, std::uint64_t remote, std::uint32_t remote_key,
                         std::uint32_t immediate) {
  ibv_send_wr request{};
  request.wr_id = work_id(kind, staging());
  request.sg_list = &local;
  request.num_sge = local.length > 0 ? 1 : 0;
  request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
  request.send_flags = IBV_SEND_SIGNALED;
  request.imm_data = htonl(immediate);
  request.wr.rdma.remote_addr = remote;
  request.wr.rdma.rkey = remote_key;
  ibv_send_wr* refused = nullptr;
  check_posted(ibv_post_send(pairs_[staging()].get(), &request, &refused));
}

void Queues::check_posted(int error) const {
  if (error != 0) {
    throw Error(Status::failed, fmt::format("cannot post work on {}: {}", port_.name(), error_text(error)));
  }
}

void Queues::post_empty_write(std::size_t queue, WorkId::Kind kind) {
  ibv_send_wr request{};
  request.wr_id = work_id(kind, queue);
  request.opcode = IBV_WR_RDMA_WRITE;
  request.send_flags = IBV_SEND_SIGNALED;
  ibv_send_wr* refused = nullptr;
  if (const int error = ibv_post_send(pairs_[queue].get(), &request, &refused); error != 0) {
    port_.device->fail("post an empty write", error);
  }
}

void Queues::post_receive(std::size_t queue, std::uint32_t slot, ibv_sge buffer) {
  ibv_recv_wr request{work_id(WorkId::Kind::receive, queue, slot), nullptr, &buffer,
                      buffer.length > 0 ? 1 : 0};
  ibv_recv_wr* refused = nullptr;
  if (const int error = ibv_post_recv(pairs_[queue].get(), &request, &refused); error != 0) {
    port_.device->fail("post a receive", error);
  }
}

std::span<const ibv_wc> Queues::poll() {
  if (early_.empty()) return poll_device();
  const std::size_t taken = std::min(early_.size(), polled_.size());
  std::copy_n(early_.begin(), taken, polled_.begin());
  early_.erase(early_.begin(), early_.begin() + static_cast<std::ptrdiff_t>(taken));
  return std::span(polled_).first(taken);
}

std::span<const ibv_wc> Queues::poll_device() {
  const int taken = ibv_poll_cq(completions_.get(), static_cast<int>(polled_.size()), polled_.data());
  if (taken < 0) throw Error(Status::failed, fmt::format("cannot poll completions on {}", port_.name()));
  return std::span(polled_).first(static_cast<std::size_t>(taken));
}

void Queues::check(const ibv_wc& completion) const {
  const auto error = [&](Status status, std::string_view meaning) {
    return Error(status, fmt::format("RDMA on {} failed: {} ({}, vendor code {:#x})", port_.name(), meaning,
                                     api().wc_status_str(completion.status), completion.vendor_err));
  };
  switch (completion.status) {
    case IBV_WC_SUCCESS:
      return;
    case IBV_WC_REM_ACCESS_ERR:
      throw error(Status::out_of_bounds, "the peer's memory is not registered any more");
    case IBV_WC_RETRY_EXC_ERR:
    case IBV_WC_RNR_RETRY_EXC_ERR:
      throw error(Status::peer_lost, "the peer's port does not answer");
    case IBV_WC_WR_FLUSH_ERR:
      throw error(Status::peer_lost, "the connection broke");
    case IBV_WC_LOC_PROT_ERR:
      throw error(Status::failed, "local memory was unregistered while in use");
    default:
      throw error(Status::failed, "a work request was refused");
  }
}

void Queues::arm() {
  if (const int error = ibv_req_notify_cq(completions_.get(), 0); error != 0) {
    port_.device->fail("ask for a completion event", error);
  }
}

void Queues::clear_descriptor() {
  ibv_cq* queue = nullptr;
  void* context = nullptr;
  while (api().get_cq_event(channel_.get(), &queue, &context) == 0) api().ack_cq_events(queue, 1);
}

// The marker goes on the send queue because Soft-RoCE never flushes a receive posted in the error state.
void Queues::start_drain() {
  for (std::size_t queue = 0; queue < pairs_.size(); ++queue) {
    try {
      ibv_qp_attr attributes{};
      attributes.qp_state = IBV_QPS_ERR;
      modify(*pairs_[queue], attributes, 0, "stop a queue pair");
      post_empty_write(queue, WorkId::Kind::drain);
    } catch (const Error& error) {
      log::warning("{}", error.what());
      drain_failed_ = true;
    }
  }
}

Queues::Drain Queues::drain(bool arm_first) try {
  if (drain_failed_) return Drain::failed;
  if (arm_first) arm();
  for (auto polled = poll_device(); !polled.empty(); polled = poll_device()) {
    for (const ibv_wc& completion : polled) {
      if (id_of(completion).kind == WorkId::Kind::drain) ++drained_;
    }
  }
  return drained_ == pairs_.size() ? Drain::done : Drain::under_way;
} catch (const Error& error) {
  log::warning("{}", error.what());
  return Drain::failed;
}

bool Queues::destroy_pairs() {
  for (Owned<ibv_qp>& pair : pairs_) {
    if (api().destroy_qp(pair.get()) == 0) std::ignore = pair.release();
  }
  std::erase(pairs_, nullptr);
  return pairs_.empty();
}

}  // namespace kvferry::verbs
