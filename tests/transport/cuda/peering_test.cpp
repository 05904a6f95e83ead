// A lender and a borrower, with the test carrying their messages.
#include <future>

#include "common/catch.hpp"
#include "common/waiting.hpp"
#include "gate.hpp"
#include "gpu_test.hpp"
#include "transport/cuda/borrower.hpp"
#include "transport/cuda/lender.hpp"
#include "transport/enroll.hpp"

namespace kvferry::test {
namespace {

using namespace link_messages;
using namespace std::chrono_literals;

struct Rig {
  /// Gives what the lender says at once.
  std::optional<Outcome> share(RegionId region) {
    const Pieces pieces = start_of(region, 1);
    Access source(registry, pieces);
    return lender->share(source, 0, [this](const Outcome& answer) { answers.push_back(answer); });
  }

  template <class Message>
  Message last_told() {
    chores.wait();
    return std::get<Message>(told.back());
  }

  Outcome answer_to(GpuOffer offer) {
    borrower->on(offer);
    return last_told<GpuMapped>().outcome;
  }

  const GpuMemory block = cuda::allocate_device(gpu(), chunk_bytes);
  const GpuMemory vmm = allocate_gpu_memory(0, chunk_bytes);
  cuda::Stations stations{0};
  Registry registry;
  const RegionId block_region = registry.add(enroll(block.bytes(), nullptr, stations));
  const RegionId vmm_region = registry.add(enroll(vmm.bytes(), nullptr, stations));
  std::vector<GpuMessage> told;
  std::vector<Outcome> answers;
  cuda::Chores chores;
  const cuda::Peering peering{stations,
                              chores,
                              "the peer",
                              true,
                              [this](const GpuMessage& message) { told.push_back(message); },
                              [](const Descriptor&) {},
                              [] { return Descriptor(); }};
  const std::shared_ptr<cuda::Lender> lender = std::make_shared<cuda::Lender>(peering);
  const std::shared_ptr<cuda::Borrower> borrower = std::make_shared<cuda::Borrower>(peering);
};

TEST_CASE("an offer reaches this process's own memory only while that is registered") {
  Rig rig;
  rig.share(rig.block_region);
  const std::uint64_t key = rig.last_told<GpuOffer>().local_key;
  for (const std::uint64_t other : {std::uint64_t{0}, key + 2, cuda::address_of(rig.block.data())}) {
    CHECK(rig.answer_to({.region = 1, .local_key = other}).status == Status::unavailable);
  }
  CHECK(rig.answer_to({.region = 1, .local_key = key}) == Outcome());

  const Registry::Removed removed = rig.registry.remove(rig.block_region);
  auto unregistered = std::async(
      std::launch::async, [&] { removed.mapped().device->wait_for_importers(Clock::time_point::max()); });
  CHECK(unregistered.wait_for(50ms) == std::future_status::timeout);
  rig.borrower->on(GpuWithdrawn{1});
  unregistered.get();
  CHECK(rig.answer_to({.region = 1, .local_key = key}).status == Status::unavailable);
}

TEST_CASE("a region that was refused is offered again") {
  const Outcome refusal{GENERATE(Status::out_of_bounds, Status::failed), "not now"};
  Rig rig;
  CHECK_FALSE(rig.share(rig.block_region));
  rig.chores.wait();
  rig.lender->on(GpuMapped{rig.block_region, 0, refusal});
  CHECK(rig.answers == std::vector{refusal});

  const auto offered = [&] { return !rig.share(rig.block_region); };
  CHECK((refusal.status == Status::out_of_bounds ? offered() : eventually(offered)));
  rig.chores.wait();
  CHECK(rig.told.size() == 2);
  rig.lender->on(GpuMapped{rig.block_region, 0});
  CHECK(rig.share(rig.block_region) == Outcome());
}

TEST_CASE("the lifeline never goes with an offer that needs a socket") {
  Rig rig;
  std::promise<void> both_shared;
  rig.chores.post(rig.lender.get(), [&] { both_shared.get_future().wait(); });
  rig.share(rig.vmm_region);
  rig.share(rig.block_region);
  both_shared.set_value();
  CHECK(rig.last_told<GpuOffer>().with_lifeline);
  CHECK_FALSE(std::get<GpuOffer>(rig.told.at(0)).with_lifeline);
}

}  // namespace
}  // namespace kvferry::test
