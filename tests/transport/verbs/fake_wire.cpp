// The fake library's data path.
#include <sys/eventfd.h>

#include <cerrno>
#include <cstring>
#include <utility>

#include "fake_state.hpp"

namespace kvferry::test::fake {
namespace {

void* pointer(std::uint64_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void complete(Pair& pair, std::uint64_t id, ibv_wc_status status, std::uint32_t frees,
              std::uint32_t bytes = 0, std::optional<std::uint32_t> immediate = {}) {
  auto& queue = *static_cast<Completions*>(pair.send_cq);
  if (!state().expect(std::cmp_less(queue.entries.size(), queue.cqe), "a completion queue overran")) return;
  ibv_wc completion{};
  completion.wr_id = id;
  completion.status = status;
  completion.qp_num = pair.qp_num;
  completion.byte_len = bytes;
  completion.wc_flags = immediate ? IBV_WC_WITH_IMM : 0;
  completion.imm_data = immediate.value_or(0);
  queue.entries.push_back({completion, &pair, frees});
  if (std::exchange(queue.armed, false)) eventfd_write(queue.channel->fd, 1);
}

bool permits(const Pair& pair, std::uint32_t local_key, std::uint64_t address, std::uint32_t bytes,
             unsigned access) {
  const auto found = state().regions.find(local_key);
  if (found == state().regions.end()) return false;
  const Region& region = found->second;
  const auto start = reinterpret_cast<std::uint64_t>(region.addr);
  return region.pd == pair.pd && (region.access & access) == access && address >= start &&
         address + bytes <= start + region.length;
}

Pair* peer_of(const Pair& pair) {
  const auto found = state().pairs.find(pair.attributes.dest_qp_num);
  if (found == state().pairs.end()) return nullptr;
  Pair& peer = found->second;
  if (peer.state != IBV_QPS_RTR && peer.state != IBV_QPS_RTS) return nullptr;
  const ibv_qp_attr& ours = pair.attributes;
  const ibv_qp_attr& theirs = peer.attributes;
  const bool agree = theirs.dest_qp_num == pair.qp_num && theirs.rq_psn == ours.sq_psn &&
                     theirs.path_mtu == ours.path_mtu && ours.max_rd_atomic <= theirs.max_dest_rd_atomic;
  return state().expect(agree, "two ends of a connection disagree") ? &peer : nullptr;
}

// Nothing, while the peer has no receive posted.
std::optional<ibv_wc_status> carry_out(Pair& pair, const Pair::Send& send) {
  const auto& [request, piece] = send;
  const bool reads = request.opcode == IBV_WR_RDMA_READ;
  if (piece.length > nic_of(pair.context).max_message) return IBV_WC_LOC_LEN_ERR;
  if (piece.length > 0 &&
      !permits(pair, piece.lkey, piece.addr, piece.length, reads ? IBV_ACCESS_LOCAL_WRITE : 0)) {
    return IBV_WC_LOC_PROT_ERR;
  }
  Pair* const peer = peer_of(pair);
  if (peer == nullptr) return IBV_WC_RETRY_EXC_ERR;
  if (piece.length > nic_of(peer->context).max_message) return IBV_WC_REM_INV_REQ_ERR;

  const bool has_immediate = request.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
  if (has_immediate && !state().expect(!peer->receives.empty(), "an immediate found no receive")) {
    return std::nullopt;
  }
  if (request.opcode == IBV_WR_SEND) {
    if (peer->receives.empty()) return std::nullopt;
    const auto [id, buffer] = peer->receives.front();
    if (piece.length > buffer.length) return IBV_WC_REM_INV_REQ_ERR;
    if (!permits(*peer, buffer.lkey, buffer.addr, buffer.length, IBV_ACCESS_LOCAL_WRITE))
      return IBV_WC_REM_OP_ERR;
    peer->receives.pop_front();
    std::memcpy(pointer(buffer.addr), pointer(piece.addr), piece.length);
    complete(*peer, id, IBV_WC_SUCCESS, 0, piece.length);
  } else if (piece.length > 0) {
    const unsigned access = reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    const std::uint64_t remote = request.wr.rdma.remote_addr;
    if ((peer->attributes.qp_access_flags & access) == 0 ||
        !permits(*peer, request.wr.rdma.rkey - 1, remote, piece.length, access)) {
      return IBV_WC_REM_ACCESS_ERR;
    }
    void* const ours = pointer(piece.addr + state().regions.at(piece.lkey).shift);
    void* const theirs = pointer(remote + state().regions.at(request.wr.rdma.rkey - 1).shift);
    std::memcpy(reads ? ours : theirs, reads ? theirs : ours, piece.length);
  }
  if (has_immediate) receive_immediate(*peer, request.imm_data, piece.length);
  return IBV_WC_SUCCESS;
}

bool refuses_now() {
  std::optional<int>& left = state().faults.posts_before_refusal;
  if (!left || (*left)-- > 0) return false;
  left.reset();
  return true;
}

}  // namespace

void receive_immediate(Pair& pair, std::uint32_t immediate, std::uint32_t bytes) {
  complete(pair, pair.receives.front().id, IBV_WC_SUCCESS, 0, bytes, immediate);
  pair.receives.pop_front();
}

void run(Pair& pair) {
  while (!pair.sends.empty() && pair.state == IBV_QPS_RTS) {
    const ibv_send_wr& request = pair.sends.front().request;
    const std::optional<ibv_wc_status> status = carry_out(pair, pair.sends.front());
    if (!status) return;
    ++pair.unsignalled;
    if (status != IBV_WC_SUCCESS) pair.state = IBV_QPS_ERR;
    if (status != IBV_WC_SUCCESS || (request.send_flags & IBV_SEND_SIGNALED) != 0) {
      complete(pair, request.wr_id, *status, std::exchange(pair.unsignalled, 0));
    }
    pair.sends.pop_front();
  }
  if (pair.state != IBV_QPS_ERR || state().faults.never_flush) return;
  for (const auto& send : std::exchange(pair.sends, {})) {
    complete(pair, send.request.wr_id, IBV_WC_WR_FLUSH_ERR, std::exchange(pair.unsignalled, 0) + 1);
  }
  for (const auto& receive : std::exchange(pair.receives, {}))
    complete(pair, receive.id, IBV_WC_WR_FLUSH_ERR, 0);
}

void run_all() {
  if (state().holding) return;
  for (auto& [number, pair] : state().pairs) run(pair);
}

int post_send(ibv_qp* handle, ibv_send_wr* request, ibv_send_wr** refused) {
  const std::lock_guard lock(state().mutex);
  Pair& pair = *static_cast<Pair*>(handle);
  ++state().record.doorbells;
  for (; request != nullptr; request = request->next) {
    if (!state().expect(pair.state == IBV_QPS_RTS || pair.state == IBV_QPS_ERR, "a send came before RTS") ||
        !state().expect(pair.taken < pair.capacity.max_send_wr, "a send queue overflowed") ||
        !state().expect(request->num_sge <= 1, "a send has too many pieces") || refuses_now()) {
      break;
    }
    const ibv_sge piece = request->num_sge == 1 ? *request->sg_list : ibv_sge{};
    state().expect(request->num_sge == 0 || piece.length > 0, "a piece of length 0 means 2 GiB to some NICs");
    ++pair.taken;
    pair.sends.push_back({*request, piece});
    state().record.requests.push_back(
        {pair.qp_num, request->opcode, piece.length, (request->send_flags & IBV_SEND_SIGNALED) != 0});
  }
  run_all();
  *refused = request;
  return request == nullptr ? 0 : ENOMEM;
}

int post_recv(ibv_qp* handle, ibv_recv_wr* request, ibv_recv_wr** refused) {
  const std::lock_guard lock(state().mutex);
  Pair& pair = *static_cast<Pair*>(handle);
  for (; request != nullptr; request = request->next) {
    if (!state().expect(pair.state != IBV_QPS_RESET, "a receive came before INIT") ||
        !state().expect(pair.receives.size() < pair.capacity.max_recv_wr, "a receive queue overflowed")) {
      break;
    }
    pair.receives.push_back({request->wr_id, request->num_sge == 1 ? *request->sg_list : ibv_sge{}});
  }
  run_all();
  *refused = request;
  return request == nullptr ? 0 : ENOMEM;
}

int poll_cq(ibv_cq* queue, int most, ibv_wc* completions) {
  const std::lock_guard lock(state().mutex);
  auto& entries = static_cast<Completions*>(queue)->entries;
  int count = 0;
  for (; count < most && !entries.empty(); entries.pop_front()) {
    entries.front().pair->taken -= entries.front().frees;
    completions[count++] = entries.front().completion;
  }
  return count;
}

int req_notify_cq(ibv_cq* queue, int /*solicited_only*/) {
  const std::lock_guard lock(state().mutex);
  static_cast<Completions*>(queue)->armed = true;
  return 0;
}

}  // namespace kvferry::test::fake
