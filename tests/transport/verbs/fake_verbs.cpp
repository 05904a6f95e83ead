// The fake library's set-up calls.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>

#include "common/catch.hpp"
#include "fake_state.hpp"
#include "transport/cuda/direct.hpp"

namespace kvferry::test {
namespace fake {
namespace {

// Calls `function` with the lock held.
template <auto function>
struct Locked;
template <class Result, class... Args, Result (*function)(Args...)>
struct Locked<function> {
  static Result call(Args... args) {
    const std::lock_guard lock(state().mutex);
    return function(args...);
  }
};

template <class T>
T* make(ibv_context* context) {
  ++state().record.live_objects;
  T* const object = new T();
  object->context = context;
  return object;
}

template <class T>
int unmake(T* object) {
  --state().record.live_objects;
  delete object;
  return 0;
}

std::nullptr_t refuse(int error) {
  errno = error;
  return nullptr;
}

void expect_nonblocking(int descriptor) {
  state().expect((fcntl(descriptor, F_GETFL) & O_NONBLOCK) != 0, "reading events could block");
}

ibv_device** get_device_list(int* /*count*/) {
  auto** const list = new ibv_device*[state().devices.size() + 1]();
  std::size_t count = 0;
  for (Device& device : state().devices) {
    if (device.nic.has_provider) list[count++] = &device;
  }
  return list;
}

ibv_context* open_device(ibv_device* device) {
  ++state().record.live_objects;
  auto* const context = state().contexts.emplace_back(new Context());
  context->device = device;
  context->async_fd = eventfd(0, EFD_CLOEXEC);
  context->ops.post_send = post_send;
  context->ops.post_recv = post_recv;
  context->ops.poll_cq = poll_cq;
  context->ops.req_notify_cq = req_notify_cq;
  return context;
}

int close_device(ibv_context* context) {
  std::erase(state().contexts, context);
  close(context->async_fd);
  return unmake(static_cast<Context*>(context));
}

int query_device(ibv_context* context, ibv_device_attr* limits) {
  const FakeNic& nic = nic_of(context);
  limits->phys_port_cnt = static_cast<std::uint8_t>(nic.ports);
  limits->max_mr_size = nic.max_region;
  limits->max_qp_wr = 32768;
  limits->max_qp_rd_atom = limits->max_qp_init_rd_atom = nic.reads;
  return 0;
}

int query_port(ibv_context* context, std::uint8_t /*port*/, ibv_port_attr* port) {
  const FakeNic& nic = nic_of(context);
  port->state = nic.state;
  port->link_layer = nic.link_layer;
  port->flags = nic.flags;
  port->lid = nic.lid;
  port->active_mtu = nic.mtu;
  port->max_msg_sz = nic.max_message;
  port->gid_tbl_len = 16;
  port->pkey_tbl_len = 4;
  return 0;
}

int query_gid(ibv_context* context, std::uint8_t /*port*/, int index, ibv_gid* gid) {
  const auto& gids = nic_of(context).gids;
  *gid = {};
  if (std::cmp_less(index, gids.size())) inet_pton(AF_INET6, gids[index].address.c_str(), gid->raw);
  return 0;
}

int get_async_event(ibv_context* context, ibv_async_event* event) {
  expect_nonblocking(context->async_fd);
  auto& events = static_cast<Context*>(context)->events;
  if (events.empty()) return -1;
  *event = events.front();
  events.pop_front();
  ++state().unacknowledged_events;
  return 0;
}

void ack_async_event(ibv_async_event* /*event*/) { --state().unacknowledged_events; }

int dealloc_pd(ibv_pd* domain) {
  const auto uses = [&](const auto& entry) { return entry.second.pd == domain; };
  state().expect(std::ranges::none_of(state().regions, uses) && std::ranges::none_of(state().pairs, uses),
                 "a protection domain was freed while in use");
  return unmake(domain);
}

ibv_mr* add_region(ibv_pd* domain, void* address, std::size_t size, std::uint64_t iova, unsigned access,
                   std::uint64_t shift) {
  if (const int error = nic_of(domain->context).registration_error; error != 0) return refuse(error);
  if (size == 0 || iova != reinterpret_cast<std::uint64_t>(address)) return refuse(EINVAL);
  const std::uint32_t key = state().last_number += 2;
  state().record.access.push_back(access);
  ++state().record.live_objects;
  return &(state().regions[key] =
               Region{{domain->context, domain, address, size, 0, key, key + 1}, access, shift});
}

// The double's file holds the address at which the CPU reaches its start.
ibv_mr* add_gpu_region(ibv_pd* domain, std::uint64_t offset, std::size_t size, std::uint64_t iova, int file,
                       unsigned access) {
  std::uint64_t start = 0;
  if (pread(file, &start, sizeof start, 0) != sizeof start || (iova - offset) % sysconf(_SC_PAGESIZE) != 0)
    return refuse(EINVAL);
  return add_region(domain, cuda::pointer_to(iova), size, iova, access, start + offset - iova);
}

ibv_mr* reg_dmabuf_mr(ibv_pd* domain, std::uint64_t offset, std::size_t size, std::uint64_t iova, int file,
                      int access) {
  return nic_of(domain->context).dma_buf ? add_gpu_region(domain, offset, size, iova, file, access)
                                         : refuse(EOPNOTSUPP);
}

ibv_mr* reg_mr_iova2(ibv_pd* domain, void* address, std::size_t size, std::uint64_t iova, unsigned access) {
  const std::span bytes(static_cast<std::byte*>(address), size);
  const cuda::MemoryFacts facts = cuda::classify(bytes);
  if (facts.kind != cuda::MemoryKind::device) return add_region(domain, address, size, iova, access, 0);
  if (!nic_of(domain->context).peer_memory) return refuse(EFAULT);
  const cuda::DmaBuf pages = cuda::export_dma_buf(bytes, facts);
  return add_gpu_region(domain, pages.offset, size, iova, pages.file.get(), access);
}

ibv_mr* reg_mr(ibv_pd* domain, void* address, std::size_t size, int access) {
  state().expect((access & IBV_ACCESS_RELAXED_ORDERING) == 0, "the old call takes no optional flag");
  return reg_mr_iova2(domain, address, size, reinterpret_cast<std::uint64_t>(address), access);
}

int dereg_mr(ibv_mr* region) {
  --state().record.live_objects;
  state().regions.erase(std::uint32_t{region->lkey});
  return 0;
}

ibv_comp_channel* create_comp_channel(ibv_context* context) {
  auto* const channel = make<Channel>(context);
  channel->fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
  return channel;
}

int destroy_comp_channel(ibv_comp_channel* handle) {
  auto* const channel = static_cast<Channel*>(handle);
  state().expect(channel->completions == nullptr, "a channel was destroyed while in use");
  close(channel->fd);
  return unmake(channel);
}

ibv_cq* create_cq(ibv_context* context, int entries, void* owner, ibv_comp_channel* channel, int /*vector*/) {
  auto* const queue = static_cast<Channel*>(channel)->completions = make<Completions>(context);
  queue->cqe = entries;
  queue->cq_context = owner;
  queue->channel = channel;
  return queue;
}

int destroy_cq(ibv_cq* handle) {
  auto* const queue = static_cast<Completions*>(handle);
  state().expect(queue->unacknowledged == 0, "a completion event was not acknowledged");
  state().expect(
      std::ranges::none_of(state().pairs, [&](auto& entry) { return entry.second.send_cq == queue; }),
      "a completion queue was destroyed while in use");
  static_cast<Channel*>(queue->channel)->completions = nullptr;
  return unmake(queue);
}

int get_cq_event(ibv_comp_channel* handle, ibv_cq** queue, void** owner) {
  expect_nonblocking(handle->fd);
  eventfd_t one = 0;
  if (eventfd_read(handle->fd, &one) != 0) return -1;
  Completions* const completions = static_cast<Channel*>(handle)->completions;
  ++completions->unacknowledged;
  *queue = completions;
  *owner = completions->cq_context;
  return 0;
}

void ack_cq_events(ibv_cq* queue, unsigned count) {
  static_cast<Completions*>(queue)->unacknowledged -= static_cast<int>(count);
}

ibv_qp* create_qp(ibv_pd* domain, ibv_qp_init_attr* shape) {
  if (shape->qp_type != IBV_QPT_RC || !nic_of(domain->context).has_rc) return refuse(EOPNOTSUPP);
  ++state().record.live_objects;
  Pair& pair = state().pairs[state().last_number += 2];
  pair.qp_num = state().last_number;
  pair.context = domain->context;
  pair.pd = domain;
  pair.qp_context = shape->qp_context;
  pair.send_cq = shape->send_cq;
  pair.capacity = shape->cap;
  return &pair;
}

int modify_qp(ibv_qp* handle, ibv_qp_attr* given, int mask) {
  Pair& pair = *static_cast<Pair*>(handle);
  const auto step = [&](ibv_qp_state from, int needed) {
    return state().expect(pair.state == from && mask == (needed | IBV_QP_STATE), "a bad change of state");
  };
  ibv_qp_attr& kept = pair.attributes;
  if (given->qp_state == IBV_QPS_INIT) {
    if (!step(IBV_QPS_RESET, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS)) return EINVAL;
    kept.pkey_index = given->pkey_index;
    kept.port_num = given->port_num;
    kept.qp_access_flags = given->qp_access_flags;
  } else if (given->qp_state == IBV_QPS_RTR) {
    if (state().faults.connect_timeouts-- > 0) return ETIMEDOUT;
    if (!step(IBV_QPS_INIT, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                                IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER)) {
      return EINVAL;
    }
    kept.ah_attr = given->ah_attr;
    kept.path_mtu = given->path_mtu;
    kept.dest_qp_num = given->dest_qp_num;
    kept.rq_psn = given->rq_psn;
    kept.max_dest_rd_atomic = given->max_dest_rd_atomic;
  } else if (given->qp_state == IBV_QPS_RTS) {
    if (!step(IBV_QPS_RTR, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                               IBV_QP_MAX_QP_RD_ATOMIC)) {
      return EINVAL;
    }
    kept.sq_psn = given->sq_psn;
    kept.timeout = given->timeout;
    kept.retry_cnt = given->retry_cnt;
    kept.max_rd_atomic = given->max_rd_atomic;
    state().record.connected.push_back(kept);
  } else if (state().faults.refuse_error_state) {
    return EIO;
  }
  pair.state = given->qp_state;
  run_all();
  return 0;
}

int destroy_qp(ibv_qp* pair) {
  if (state().faults.refuse_destroy) return EIO;
  std::erase_if(static_cast<Completions*>(pair->send_cq)->entries,
                [&](const auto& entry) { return entry.pair == pair; });
  --state().record.live_objects;
  state().pairs.erase(std::uint32_t{pair->qp_num});
  return 0;
}

void write_line(const std::filesystem::path& file, const std::string& line) {
  std::filesystem::create_directories(file.parent_path());
  if (!line.empty()) std::ofstream(file) << line << '\n';
}

}  // namespace
}  // namespace fake

FakeVerbs::FakeVerbs(const std::vector<FakeNic>& nics) : state_(std::make_unique<State>()) {
  State::current = state_.get();
  std::string folder = std::filesystem::temp_directory_path() / "kvferry-sysfs-XXXXXX";
  REQUIRE(mkdtemp(folder.data()) != nullptr);
  state_->sysfs = folder;
  for (const FakeNic& nic : nics) {
    fake::Device& device = state_->devices.emplace_back(nic);
    const std::filesystem::path home = state_->sysfs / nic.name;
    nic.name.copy(device.name, sizeof device.name - 1);
    home.string().copy(device.ibdev_path, sizeof device.ibdev_path - 1);
    device.transport_type = nic.transport;
    for (int port = 1; port <= nic.ports; ++port) {
      const auto attributes = home / "ports" / std::to_string(port) / "gid_attrs";
      for (std::size_t index = 0; index < nic.gids.size(); ++index) {
        fake::write_line(attributes / "types" / std::to_string(index), nic.gids[index].type);
        fake::write_line(attributes / "ndevs" / std::to_string(index), nic.gids[index].interface);
      }
    }
  }
}

FakeVerbs::~FakeVerbs() {
  for (const std::string& violation : state_->record.violations) FAIL_CHECK(violation);
  CHECK(state_->unacknowledged_events == 0);
  if (!state_->faults.refuse_destroy) CHECK(state_->record.live_objects == 0);
  std::error_code ignored;
  std::filesystem::remove_all(state_->sysfs, ignored);
  State::current = nullptr;
}

verbs::Api FakeVerbs::api() const {
  using namespace fake;
  return {.fork_init = [] { return state().faults.fork_init; },
          .get_device_list = Locked<get_device_list>::call,
          .free_device_list = [](ibv_device** list) { delete[] list; },
          .open_device = Locked<open_device>::call,
          .close_device = Locked<close_device>::call,
          .query_device = Locked<query_device>::call,
          .query_port = Locked<query_port>::call,
          .query_gid = Locked<query_gid>::call,
          .get_async_event = Locked<get_async_event>::call,
          .ack_async_event = Locked<ack_async_event>::call,
          .alloc_pd = Locked<make<ibv_pd>>::call,
          .dealloc_pd = Locked<dealloc_pd>::call,
          .reg_mr = Locked<reg_mr>::call,
          .dereg_mr = Locked<dereg_mr>::call,
          .create_comp_channel = Locked<create_comp_channel>::call,
          .destroy_comp_channel = Locked<destroy_comp_channel>::call,
          .create_cq = Locked<create_cq>::call,
          .destroy_cq = Locked<destroy_cq>::call,
          .get_cq_event = Locked<get_cq_event>::call,
          .ack_cq_events = Locked<ack_cq_events>::call,
          .create_qp = Locked<create_qp>::call,
          .modify_qp = Locked<modify_qp>::call,
          .destroy_qp = Locked<destroy_qp>::call,
          .wc_status_str = [](ibv_wc_status) { return "some status"; },
          .event_type_str = [](ibv_event_type) { return "some event"; },
          .reg_mr_iova2 = Locked<reg_mr_iova2>::call,
          .reg_dmabuf_mr = Locked<reg_dmabuf_mr>::call,
          .kernel_devices = state_->sysfs};
}

FakeFaults& FakeVerbs::faults() { return state_->faults; }
FakeRecord& FakeVerbs::record() { return state_->record; }
FakeNic& FakeVerbs::nic(std::size_t index) { return state_->devices.at(index).nic; }

std::vector<FakeRequest> FakeVerbs::requests() const {
  const std::lock_guard lock(state_->mutex);
  return state_->record.requests;
}

void FakeVerbs::hold() {
  const std::lock_guard lock(state_->mutex);
  state_->holding = true;
}

void FakeVerbs::run(std::uint32_t queue_pair) {
  const std::lock_guard lock(state_->mutex);
  fake::run(state_->pairs.at(queue_pair));
}

void FakeVerbs::release() {
  const std::lock_guard lock(state_->mutex);
  state_->holding = false;
  fake::run_all();
}

void FakeVerbs::send_immediate(std::uint32_t queue_pair, std::uint32_t immediate) const {
  const std::lock_guard lock(state_->mutex);
  fake::receive_immediate(state_->pairs.at(queue_pair), htonl(immediate), 0);
}

bool FakeVerbs::all_armed() const {
  const std::lock_guard lock(state_->mutex);
  return std::ranges::all_of(state_->pairs, [](const auto& entry) {
    return static_cast<const fake::Completions*>(entry.second.send_cq)->armed;
  });
}

void FakeVerbs::raise(std::size_t nic, ibv_event_type type) {
  const std::lock_guard lock(state_->mutex);
  for (fake::Context* context : state_->contexts) {
    if (context->device == &state_->devices.at(nic)) context->events.push_back({{.port_num = 1}, type});
  }
}

void FakeVerbs::raise_on_queue_pair(std::uint32_t queue_pair, ibv_event_type type) {
  const std::lock_guard lock(state_->mutex);
  fake::Pair& pair = state_->pairs.at(queue_pair);
  ibv_async_event event{{.qp = &pair}, type};
  if (type == IBV_EVENT_CQ_ERR) event.element.cq = pair.send_cq;
  static_cast<fake::Context*>(pair.context)->events.push_back(event);
}

}  // namespace kvferry::test
