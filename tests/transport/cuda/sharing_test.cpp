#include "transport/cuda/sharing.hpp"

#include <fcntl.h>

#include <algorithm>

#include "common/catch.hpp"
#include "gpu_test.hpp"
#include "peer.hpp"
#include "support/passing.hpp"

namespace kvferry::test {
namespace {

using Verb = Request::Verb;
using Content = std::vector<Stretch>;

constexpr std::uint64_t patience_ms = 60'000;

// Chunk i holds the byte i + 1.
GpuMemory numbered_chunks(std::size_t count) {
  GpuMemory memory = allocate_gpu_memory(0, count * chunk_bytes, chunk_bytes);
  for (std::size_t i = 0; i < count; ++i) put(memory.data() + i * chunk_bytes, Bytes(chunk_bytes, i + 1));
  return memory;
}

bool can_export(const GpuMemory& memory, HandleKind kind) {
  if (std::ranges::count(handle_kinds(memory.bytes()), kind) > 0) return true;
  const Outcome refusal = thrown_by([&] { GpuExport(memory.bytes(), kind); });
  REQUIRE(kind == HandleKind::fabric);
  REQUIRE_FALSE(refusal.landed());
  WARN("skipped with FABRIC handles: " << refusal.reason);
  return false;
}

Outcome share(Peer& peer, const GpuExport& offer) {
  peer.send({.argument = patience_ms, .description = offer.description()});
  offer.send_descriptors(peer.descriptors.get());
  return peer.receive().outcome;
}

Content read(Peer& peer, std::uint32_t slot, std::uint64_t step = 1) {
  const Reply reply = peer.ask({Verb::read, slot, step});
  REQUIRE(reply.outcome == Outcome{});
  return reply.content;
}

bool still_mapped_after_release(Peer& peer, std::uint32_t slot) {
  return peer.ask({Verb::release, slot}).answer != 0;
}

}  // namespace

TEST_CASE("a peer reads and writes VMM chunks as one span") {
  const HandleKind kind = GENERATE(HandleKind::posix_descriptor, HandleKind::fabric);
  const std::size_t count = GENERATE(1, 3);
  const GpuMemory memory = numbered_chunks(count);
  if (!can_export(memory, kind)) return;
  Peer peer;
  REQUIRE(share(peer, GpuExport(memory.bytes(), kind)) == Outcome{});

  Content expected;
  for (std::size_t i = 0; i < count; ++i) expected.push_back({i + 1, chunk_bytes});
  CHECK(read(peer, 0) == expected);
  REQUIRE(peer.ask({Verb::fill, 0, 0x77}).outcome == Outcome{});
  CHECK((fetch(memory.bytes()) == Bytes(memory.size(), 0x77)));
  CHECK_FALSE(still_mapped_after_release(peer, 0));
}

TEST_CASE("any range of VMM memory is shared exactly, and outlives its owner's mapping") {
  GpuMemory memory = numbered_chunks(4);
  Peer peer;
  const GpuExport offer(memory.bytes().subspan(2 * chunk_bytes - 5, chunk_bytes + 12),
                        HandleKind::posix_descriptor);
  REQUIRE(share(peer, offer) == Outcome{});
  memory.reset();
  CHECK(offer.stale());
  CHECK(read(peer, 0) == Content{{2, 5}, {3, chunk_bytes}, {4, 7}});
}

TEST_CASE("two thousand descriptors reach a peer that may open 256 files") {
  constexpr std::size_t count = 2000;
  const GpuMemory memory = allocate_gpu_memory(0, count * chunk_bytes, chunk_bytes);
  const GpuMemory numbers = cuda::allocate_pinned(gpu(), count);
  const cuda::Stream stream(gpu());
  Content expected;
  for (std::size_t i = 0; i < count; ++i) {
    expected.push_back({i % 251, 1});
    numbers.data()[i] = static_cast<std::byte>(i % 251);
    stream.copy(memory.data() + i * chunk_bytes, numbers.data() + i, 1);
  }
  drain(stream);
  Peer peer;
  const std::uint64_t files = open_files();
  REQUIRE(share(peer, GpuExport(memory.bytes(), HandleKind::posix_descriptor)) == Outcome{});
  CHECK(open_files() == files);
  CHECK(read(peer, 0, chunk_bytes) == expected);
}

TEST_CASE("a cudaMalloc block that is imported twice stays until both have gone") {
  const GpuMemory before = cuda::allocate_device(gpu(), 1000);  // The driver packs small blocks together.
  const GpuMemory memory = cuda::allocate_device(gpu(), GENERATE(3000, 3 * chunk_bytes));
  put(memory.data(), Bytes(1000, 1));
  put(memory.data() + 1000, Bytes(2000, 2));
  Peer peer;
  REQUIRE(share(peer, GpuExport(memory.bytes().subspan(990, 30), HandleKind::legacy_ipc)) == Outcome{});
  REQUIRE(share(peer, GpuExport(memory.bytes().subspan(2000, 1000), HandleKind::legacy_ipc)) == Outcome{});
  CHECK(read(peer, 0) == Content{{1, 10}, {2, 20}});
  CHECK(still_mapped_after_release(peer, 0));
  CHECK(read(peer, 1) == Content{{2, 1000}});
  CHECK_FALSE(still_mapped_after_release(peer, 1));
}

TEST_CASE("an import that fails half-way leaves nothing open") {
  const GpuMemory memory = numbered_chunks(3);
  const cuda::Export offer(memory.bytes(), HandleKind::posix_descriptor);
  Peer peer;
  // The driver opens files of its own at the first import.
  REQUIRE(share(peer, GpuExport(memory.bytes(), HandleKind::posix_descriptor)) == Outcome{});
  REQUIRE_FALSE(still_mapped_after_release(peer, 0));
  const std::uint64_t files = peer.ask({Verb::count_files}).answer;
  const int socket = peer.descriptors.get();
  REQUIRE(send_parcel(socket, 0, offer.descriptor(0).get()));
  const auto import_ends = [&](std::uint64_t timeout_ms) {
    return peer.ask({.argument = timeout_ms, .description = wire::encode(offer.description())})
        .outcome.status;
  };

  SECTION("on a descriptor that is not GPU memory") {
    REQUIRE(send_parcel(socket, 1, Descriptor(open("/dev/null", O_RDONLY | O_CLOEXEC), "open a file").get()));
    CHECK(import_ends(patience_ms) == Status::failed);
  }
  SECTION("on a descriptor out of turn") {
    REQUIRE(send_parcel(socket, 2, offer.descriptor(2).get()));
    CHECK(import_ends(patience_ms) == Status::mismatch);
  }
  SECTION("when the exporter stalls") { CHECK(import_ends(20) == Status::timed_out); }
  SECTION("when the exporter hangs up") {
    peer.descriptors = {};
    CHECK(import_ends(patience_ms) == Status::peer_lost);
  }
  CHECK(peer.ask({Verb::count_files}).answer == files);
}

TEST_CASE("sending descriptors to a peer that has gone says so") {
  const GpuMemory memory = numbered_chunks(1);
  Peer peer;
  const Descriptor socket = std::move(peer.descriptors);
  REQUIRE(peer.finish() == 0);
  const GpuExport offer(memory.bytes(), HandleKind::posix_descriptor);
  CHECK(thrown_by([&] { offer.send_descriptors(socket.get()); }).status == Status::peer_lost);
}

TEST_CASE("a description that does not add up is refused") {
  const GpuMemory memory = numbered_chunks(2);
  const cuda::Description good = cuda::Export(memory.bytes(), HandleKind::posix_descriptor).description();
  const auto import_with = [&](auto change) {
    cuda::Description description = good;
    change(description);
    return thrown_by([&] { import_gpu_memory(0, wire::encode(description)); }).status;
  };
  CHECK(import_with([](auto&) {}) == Status::invalid_argument);  // Only the socket is missing.
  CHECK(import_with([](auto& bad) { bad.offset = 1; }) == Status::mismatch);
  CHECK(import_with([](auto& bad) { bad.offset = ~std::uint64_t{0}; }) == Status::mismatch);
  CHECK(import_with([](auto& bad) { bad.block_sizes[1] = ~std::uint64_t{0}; }) == Status::mismatch);
  CHECK(import_with([](auto& bad) { bad.block_sizes.clear(); }) == Status::mismatch);
  CHECK(import_with([](auto& bad) { bad.kind = HandleKind::fabric; }) == Status::mismatch);
  CHECK(import_with([](auto& bad) { bad.kind = HandleKind::legacy_ipc; }) == Status::mismatch);
}

TEST_CASE("a cudaMalloc block that is smaller than its description is refused") {
  const GpuMemory memory = cuda::allocate_device(gpu(), chunk_bytes);
  cuda::Description description = cuda::Export(memory.bytes(), HandleKind::legacy_ipc).description();
  description.size = description.block_sizes[0] = 64 * chunk_bytes;
  CHECK(Peer().ask({.description = wire::encode(description)}).outcome.status == Status::mismatch);
}

TEST_CASE("an export of the wrong kind names the cause") {
  const std::vector<std::byte> host(64);
  const GpuMemory legacy = cuda::allocate_device(gpu(), 64);
  const GpuMemory vmm = allocate_gpu_memory(0, 64);
  CHECK(mentions(thrown_by([&] { GpuExport(host, HandleKind::legacy_ipc); }).reason, "only GPU memory"));
  CHECK(mentions(thrown_by([&] { GpuExport(legacy.bytes(), HandleKind::posix_descriptor); }).reason,
                 "need VMM"));
  CHECK(mentions(thrown_by([&] { GpuExport(vmm.bytes(), HandleKind::legacy_ipc); }).reason, "cudaMalloc"));
}

TEST_CASE("imported memory cannot be exported again") {
  const GpuMemory memory = numbered_chunks(1);
  const cuda::Export offer(memory.bytes(), HandleKind::posix_descriptor);
  cuda::Import pending(gpu(), offer.description());
  pending.add(offer.descriptor(0).get());
  const GpuMemory imported = pending.finish();
  CHECK(fetch(imported.bytes().first(8)) == Bytes(8, 1));
  CHECK(handle_kinds(imported.bytes()).empty());
}

TEST_CASE("an allocation that does not fit fails cleanly") {
  CHECK(thrown_by([] { allocate_gpu_memory(0, 0); }).status == Status::invalid_argument);
  CHECK(mentions(thrown_by([] { allocate_gpu_memory(0, std::size_t{400} << 30U); }).reason, "out of memory"));
}

TEST_CASE("a chunk that was remapped since the export is noticed, and never handed out") {
  const GpuMemory memory = numbered_chunks(3);
  const cuda::Export offer(memory.bytes(), HandleKind::posix_descriptor);
  const GpuExport first_only(memory.bytes().first(chunk_bytes), HandleKind::posix_descriptor);
  CHECK_FALSE(offer.stale());

  const cuda::Driver& driver = cuda::driver();
  const cuda::CurrentContext current(gpu());
  const std::uint64_t middle = cuda::address_of(memory.data()) + chunk_bytes;
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  REQUIRE(driver.cuMemCreate(&handle, chunk_bytes, &properties, 0) == CUDA_SUCCESS);
  CHECK(driver.cuMemUnmap(middle, chunk_bytes) == CUDA_SUCCESS);
  CHECK(driver.cuMemMap(middle, chunk_bytes, 0, handle, 0) == CUDA_SUCCESS);
  CHECK(driver.cuMemSetAccess(middle, chunk_bytes, &access, 1) == CUDA_SUCCESS);
  CHECK(driver.cuMemRelease(handle) == CUDA_SUCCESS);

  CHECK(offer.stale());
  CHECK_FALSE(first_only.stale());
  CHECK(mentions(thrown_by([&] { return offer.descriptor(1); }).reason, "remapped"));
  CHECK(handle_kinds(memory.bytes()).empty());  // The new chunk allows none.
}

}  // namespace kvferry::test
