// The fake library's objects, shared by its set-up calls and its data path.
#pragma once

#include <deque>
#include <filesystem>
#include <map>
#include <mutex>

#include "fake_verbs.hpp"

namespace kvferry::test {
namespace fake {

struct Device : ibv_device {
  explicit Device(FakeNic given) : ibv_device{}, nic(std::move(given)) {}

  FakeNic nic;
};

struct Context : ibv_context {
  std::deque<ibv_async_event> events;
};

struct Region : ibv_mr {
  unsigned access = 0;
  std::uint64_t shift = 0;  // From an address to where the CPU reaches its byte.
};

struct Pair;

struct Completions : ibv_cq {
  struct Entry {
    ibv_wc completion;
    Pair* pair;
    std::uint32_t frees;  // Send entries, which stay taken until this is polled.
  };
  std::deque<Entry> entries;
  bool armed = false;
  int unacknowledged = 0;
};

struct Channel : ibv_comp_channel {
  Channel() : ibv_comp_channel{} {}

  Completions* completions = nullptr;
};

struct Pair : ibv_qp {
  struct Send {
    ibv_send_wr request;
    ibv_sge piece;
  };
  struct Receive {
    std::uint64_t id;
    ibv_sge piece;
  };
  ibv_qp_cap capacity{};
  ibv_qp_attr attributes{};
  std::deque<Send> sends;
  std::deque<Receive> receives;
  std::uint32_t taken = 0;
  std::uint32_t unsignalled = 0;
};

int post_send(ibv_qp* handle, ibv_send_wr* request, ibv_send_wr** refused);
int post_recv(ibv_qp* handle, ibv_recv_wr* request, ibv_recv_wr** refused);
int poll_cq(ibv_cq* queue, int most, ibv_wc* completions);
int req_notify_cq(ibv_cq* queue, int solicited_only);
/// With the lock held: carries out or flushes what the pair has queued.
void run(Pair& pair);
void run_all();
/// Uses up a receive. `immediate` is in network order.
void receive_immediate(Pair& pair, std::uint32_t immediate, std::uint32_t bytes);

}  // namespace fake

struct FakeVerbs::State {
  static inline State* current = nullptr;

  /// Notes a violation unless `condition` holds.
  bool expect(bool condition, const char* rule) {
    if (!condition) record.violations.emplace_back(rule);
    return condition;
  }

  std::mutex mutex;
  std::filesystem::path sysfs;
  std::deque<fake::Device> devices;
  std::vector<fake::Context*> contexts;
  std::map<std::uint32_t, fake::Region> regions;  // By local key. The remote one is the next number.
  std::map<std::uint32_t, fake::Pair> pairs;
  std::uint32_t last_number = 0;
  int unacknowledged_events = 0;
  bool holding = false;
  FakeFaults faults;
  FakeRecord record;
};

namespace fake {

inline FakeVerbs::State& state() { return *FakeVerbs::State::current; }
inline const FakeNic& nic_of(ibv_context* context) { return static_cast<Device*>(context->device)->nic; }

}  // namespace fake
}  // namespace kvferry::test
