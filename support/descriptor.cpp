#include "support/descriptor.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <pthread.h>
#include <unistd.h>

#include <cerrno>
#include <mutex>
#include <system_error>
#include <unordered_set>

#include "kvferry/outcome.hpp"

namespace kvferry {
namespace {

struct OpenDescriptors {
  std::mutex mutex;
  std::unordered_set<int> numbers;
};

OpenDescriptors& open_descriptors();

// The numbers stay taken, by /dev/null, so that a destructor in the child cannot close someone else's file.
void drop_in_child() {
  const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const int number : open_descriptors().numbers) dup3(null, number, O_CLOEXEC);
  close(null);
  open_descriptors().mutex.unlock();
}

OpenDescriptors& open_descriptors() {
  static OpenDescriptors* const instance = [] {
    pthread_atfork([] { open_descriptors().mutex.lock(); }, [] { open_descriptors().mutex.unlock(); },
                   drop_in_child);
    return new OpenDescriptors;
  }();
  return *instance;
}

}  // namespace

Descriptor::Descriptor(int number, std::string_view what) : number_(number) {
  if (number < 0) throw_errno(what);
  const std::lock_guard lock(open_descriptors().mutex);
  open_descriptors().numbers.insert(number);
}

Descriptor::~Descriptor() {
  if (number_ < 0) return;
  const std::lock_guard lock(open_descriptors().mutex);
  open_descriptors().numbers.erase(number_);
  close(number_);
}

std::string errno_text() { return std::generic_category().message(errno); }

void throw_errno(std::string_view what) {
  const std::string cause = errno_text();
  throw Error(Status::failed, fmt::format("cannot {}: {}", what, cause));
}

}  // namespace kvferry
