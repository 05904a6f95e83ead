// Imports GPU memory as it is told, or plays one short role that needs a fresh process.
#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include <array>
#include <cstdio>
#include <map>
#include <string_view>

#include "gpu_test.hpp"
#include "peer.hpp"
#include "transport/cuda/mover.hpp"
#include "transport/cuda/sharing.hpp"

namespace kvferry::test {
namespace {

// Every `step`th byte.
cuda::DeviceSide upload_bytes(cuda::Mover& mover, std::span<std::byte> memory, std::uint64_t step) {
  const Pieces::Field field{
      .length = 1, .outer_stride = step, .outer_count = static_cast<std::uint32_t>(memory.size() / step)};
  const Pieces pieces{
      {{.fields = 1, .pages = 1}}, {step > 1 ? field : Pieces::Field{.length = memory.size()}}, {0}};
  return mover.upload(pieces, std::array{cuda::address_of(memory.data())});
}

std::vector<Stretch> read(std::span<std::byte> memory, std::uint64_t step, const cuda::Gpu& reader = gpu()) {
  cuda::Mover mover{cuda::Stream(reader)};
  const cuda::DeviceSide side = upload_bytes(mover, memory, step);
  const GpuMemory pinned = cuda::allocate_pinned(reader, side.bytes());
  mover.gather(side, {0, side.bytes()}, {cuda::address_of(pinned.data()), true});
  drain(mover.stream());
  std::vector<Stretch> content;
  for (const std::byte byte : pinned.bytes()) {
    const auto value = static_cast<std::uint64_t>(byte);
    if (content.empty() || content.back().byte != value) content.push_back({value, 0});
    ++content.back().count;
  }
  return content;
}

Reply answer(const Request& request, std::vector<GpuMemory>& slots) {
  switch (request.verb) {
    case Request::Verb::import:
      slots.push_back(import_gpu_memory(0, request.description, peer_descriptors,
                                        std::chrono::milliseconds(request.argument)));
      return {};
    case Request::Verb::read:
      return {.content = read(slots.at(request.slot).bytes(), request.argument)};
    case Request::Verb::fill:
      put(slots.at(request.slot).data(), Bytes(slots.at(request.slot).size(), request.argument));
      return {};
    case Request::Verb::release: {
      const void* const address = slots.at(request.slot).data();
      slots.at(request.slot).reset();
      return {.answer = cuda::memory_kind_at(address) == cuda::MemoryKind::device};
    }
    case Request::Verb::count_files:
      return {.answer = open_files()};
  }
  return {{Status::invalid_argument, "unknown verb"}};
}

bool serve() {
  const rlimit few_files{256, 256};
  setrlimit(RLIMIT_NOFILE, &few_files);
  std::vector<GpuMemory> slots;
  wire::Bytes in(most_message_bytes);
  while (recv(peer_requests, in.data(), in.size(), 0) > 0) {
    Reply reply;
    try {
      reply = answer(wire::decode<Request>(in), slots);
    } catch (const Error& error) {
      reply.outcome = error.outcome();
    }
    const wire::Bytes out = wire::encode(reply);
    send(peer_requests, out.data(), out.size(), MSG_NOSIGNAL);
  }
  return true;
}

bool classify_leaves_cuda_alone() {
  const std::vector<std::byte> host(4096);
  const auto is_host = [&] { return cuda::classify(host).kind == cuda::MemoryKind::host; };
  if (!is_host() || dlopen(cuda::driver_library, RTLD_LAZY | RTLD_NOLOAD) != nullptr) return false;
  const cuda::Driver& driver = cuda::driver();
  int count = 0;
  if (!is_host() || driver.cuDeviceGetCount(&count) != CUDA_ERROR_NOT_INITIALIZED) return false;
  cuda::check(driver.cuInit(0), "initialise");
  unsigned flags = 0;
  int active = 1;
  return is_host() && DRIVER_FUNCTION(cuDevicePrimaryCtxGetState, 7000)(0, &flags, &active) == CUDA_SUCCESS &&
         active == 0;
}

// The rest are mistakes, which only the double is asked to catch.
bool touch_device_memory() {
  const GpuMemory memory = cuda::allocate_device(gpu(), 64);
  *static_cast<volatile std::byte*>(memory.data()) = {};
  return true;
}

bool leak_a_handle() {
  const cuda::CurrentContext current(gpu());
  CUdeviceptr address = 0;
  cuda::driver().cuMemAlloc(&address, 64);
  return true;
}

bool use_the_null_stream() {
  drain(cuda::Stream(gpu(), nullptr));
  return true;
}

bool read_without_access() {
  read(allocate_gpu_memory(0, 64).bytes(), 1, cuda::open_gpu(1));
  return true;
}

bool read_past_the_end() {
  const GpuMemory memory = cuda::allocate_device(gpu(), 64);
  read({memory.data(), 65}, 1);
  return true;
}

}  // namespace
}  // namespace kvferry::test

int main(int argc, char** argv) try {
  using namespace kvferry::test;
  const std::map<std::string_view, bool (*)()> roles{{"serve", serve},
                                                     {"classify", classify_leaves_cuda_alone},
                                                     {"touch", touch_device_memory},
                                                     {"leak", leak_a_handle},
                                                     {"null-stream", use_the_null_stream},
                                                     {"no-access", read_without_access},
                                                     {"overrun", read_past_the_end}};
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  return argc == 2 && roles.at(argv[1])() ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "peer: %s\n", error.what());
  return 2;
}
