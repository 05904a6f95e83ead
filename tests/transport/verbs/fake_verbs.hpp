// A libibverbs that runs anywhere. It really copies, and it is as strict as the strictest NIC.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/verbs/api.hpp"

namespace kvferry::test {

struct FakeGid {
  std::string address;
  std::string type = "RoCE v2";  ///< Empty cannot be read.
  std::string interface = "eth0";
};

/// A device with `ports` ports, all alike.
struct FakeNic {
  std::string name = "nic0";
  int ports = 1;
  bool has_provider = true;
  ibv_transport_type transport = IBV_TRANSPORT_IB;
  bool has_rc = true;
  ibv_port_state state = IBV_PORT_ACTIVE;
  std::uint8_t link_layer = IBV_LINK_LAYER_ETHERNET;
  std::uint8_t flags = 0;
  std::uint16_t lid = 0;
  ibv_mtu mtu = IBV_MTU_4096;
  std::uint32_t max_message = 1U << 30;
  std::uint64_t max_region = ~std::uint64_t{0};
  int reads = 16;
  std::vector<FakeGid> gids = {{"fe80::1"}, {"::ffff:10.0.0.1"}};
  int registration_error = 0;
  bool dma_buf = false;  ///< These two take the GPU memory of the driver double.
  bool peer_memory = false;
};

struct FakeFaults {
  int fork_init = 0;
  std::optional<int> posts_before_refusal{};  ///< Work requests. Only one is refused.
  int connect_timeouts = 0;
  bool refuse_error_state = false;
  bool never_flush = false;
  bool refuse_destroy = false;
};

struct FakeRequest {
  std::uint32_t queue_pair = 0;
  ibv_wr_opcode opcode{};
  std::uint32_t bytes = 0;
  bool signalled = false;
};

/// What the library was asked to do.
struct FakeRecord {
  std::vector<FakeRequest> requests;
  std::size_t doorbells = 0;
  std::vector<ibv_qp_attr> connected;  ///< Each queue pair that reached RTS, with what it was given.
  std::vector<unsigned> access;        ///< Of each registration.
  std::vector<std::string> violations;
  int live_objects = 0;
};

/// One may exist at a time. Any thread may use the table.
class FakeVerbs {
 public:
  explicit FakeVerbs(const std::vector<FakeNic>& nics = {FakeNic{}});
  FakeVerbs(const FakeVerbs&) = delete;
  FakeVerbs& operator=(const FakeVerbs&) = delete;
  /// Fails the test for a violation or a leak.
  ~FakeVerbs();

  [[nodiscard]] verbs::Api api() const;
  /// These are for tests that have no other thread.
  [[nodiscard]] FakeFaults& faults();
  [[nodiscard]] FakeRecord& record();
  [[nodiscard]] FakeNic& nic(std::size_t index);

  /// The record's, for tests that have other threads.
  [[nodiscard]] std::vector<FakeRequest> requests() const;
  /// Posted work waits from now on. Until then it is carried out at once.
  void hold();
  /// Carries out what waits on one queue pair, and goes on holding.
  void run(std::uint32_t queue_pair);
  void release();
  /// As if its peer had sent an empty write with this immediate.
  void send_immediate(std::uint32_t queue_pair, std::uint32_t immediate) const;
  /// Every completion queue is waiting to raise an event.
  [[nodiscard]] bool all_armed() const;

  /// For the device or its first port.
  void raise(std::size_t nic, ibv_event_type type);
  void raise_on_queue_pair(std::uint32_t queue_pair, ibv_event_type type);

  struct State;

 private:
  std::unique_ptr<State> state_;
};

}  // namespace kvferry::test
