#include "transport/shm/shared_file.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "kvferry/outcome.hpp"

namespace kvferry::shm {

Descriptor make_shared_file(std::size_t size) {
  // The kernel would accept any size, and kill the process once it was used.
  struct sysinfo machine{};
  if (sysinfo(&machine) == 0 && size / machine.mem_unit > machine.totalram) {
    throw Error(Status::too_large, fmt::format("{} bytes are more than this machine's memory", size));
  }
  Descriptor file(memfd_create("kvferry", MFD_CLOEXEC | MFD_ALLOW_SEALING), "make shared memory");
  if (ftruncate(file.get(), static_cast<off_t>(size)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throw_errno(fmt::format("make {} bytes of shared memory", size));
  }
  return file;
}

Mapping::Mapping(const Descriptor& file, Rights rights) {
  struct stat facts{};
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file.get(), &facts) != 0) {
    throw Error(Status::failed, "the peer's shared memory is missing or not sealed");
  }
  const auto size = static_cast<std::size_t>(facts.st_size);
  const int protection = rights == Rights::read ? PROT_READ : PROT_READ | PROT_WRITE;
  void* const data = mmap(nullptr, size, protection, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) throw_errno(fmt::format("map {} bytes of shared memory", size));
  bytes_ = {static_cast<std::byte*>(data), size};
}

Mapping::~Mapping() { munmap(bytes_.data(), bytes_.size()); }

}  // namespace kvferry::shm
