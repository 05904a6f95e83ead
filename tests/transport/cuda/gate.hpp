#pragma once

#include <future>

#include "transport/cuda/driver.hpp"
#include "transport/cuda/resident.hpp"
#include "transport/registry.hpp"

namespace kvferry::test {

/// Holds a stream up until it is opened, or for so long that the test has plainly failed.
class Gate {
 public:
  explicit Gate(cuda::Stream stream) : stream_(std::move(stream)) {
    const cuda::CurrentContext current(stream_.gpu());
    const auto hold = [](void* gate) {
      static_cast<Gate*>(gate)->opened_.wait_for(std::chrono::seconds(20));
    };
    const auto launch =
        reinterpret_cast<PFN_cuLaunchHostFunc_v10000>(cuda::find_driver_function("cuLaunchHostFunc", 10000));
    cuda::check(launch(stream_.handle(), hold, this), "hold a stream");
  }

  /// Returns once the stream has run what it holds.
  void open() {
    open_.set_value();
    const cuda::Event event(stream_.gpu());
    event.record(stream_);
    event.wait();
  }

  [[nodiscard]] const cuda::Stream& stream() const { return stream_; }

 private:
  cuda::Stream stream_;
  std::promise<void> open_;
  std::future<void> opened_ = open_.get_future();
};

inline Pieces start_of(RegionId region, std::uint64_t bytes) {
  return {.groups = {{.fields = 1, .spans = 1}}, .fields = {{.region = region}}, .spans = {{0, bytes}}};
}

/// One of an engine's streams on the GPU of that region.
inline cuda::Stream stream_of(Registry& registry, RegionId region, cuda::Queue cuda::Station::* queue) {
  const Pieces pieces = start_of(region, 1);
  const Access access(registry, pieces);
  std::optional<cuda::Stream> stream;
  cuda::Pending unused;
  (access.region(0).device->station().*queue).run(unused, [&](cuda::Mover& mover) {
    stream = mover.stream();
  });
  return stream.value();
}

inline cuda::Stream incoming_stream(Registry& registry, RegionId region) {
  return stream_of(registry, region, &cuda::Station::incoming);
}

/// Puts new pages behind one chunk of VMM memory, as PyTorch's allocator can.
inline void remap(const cuda::Gpu& gpu, std::span<std::byte> chunk) {
  const cuda::CurrentContext current(gpu);
  const cuda::Driver& driver = cuda::driver();
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu.ordinal;
  const CUmemAccessDesc rights{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  const CUdeviceptr address = cuda::address_of(chunk.data());
  CUmemGenericAllocationHandle handle = 0;
  cuda::check(driver.cuMemCreate(&handle, chunk.size(), &properties, 0), "make a chunk");
  cuda::check(driver.cuMemUnmap(address, chunk.size()), "unmap a chunk");
  cuda::check(driver.cuMemMap(address, chunk.size(), 0, handle, 0), "map a chunk");
  cuda::check(driver.cuMemSetAccess(address, chunk.size(), &rights, 1), "open a chunk");
  driver.cuMemRelease(handle);
}

}  // namespace kvferry::test
