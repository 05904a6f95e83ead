#include "lifetime.hpp"

#include <fmt/core.h>
#include <pthread.h>

namespace kvferry::python {
namespace {

unsigned forks = 0;
[[maybe_unused]] const int counting_forks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

}  // namespace

unsigned generation() { return forks; }

void Life::check_process() const {
  if (generation_ != forks)
    refuse(fmt::format("this {} belongs to the process that forked this one; make another here", what_));
}

void Life::check() const {
  check_process();
  if (closed_) throw Error(Status::cancelled, fmt::format("the {} was closed", what_));
}

void Life::check_with_engine() const {
  check();
  if (engine_ != nullptr) engine_->check();
}

bool Life::end() {
  closed_ = true;
  return generation_ == forks;
}

nb::object awaited(nb::handle self, const char* method, Seconds timeout) {
  duration(timeout);
  return python_name<"until", "kvferry._awaiting">()(self.attr(method), self.attr("fileno"), timeout);
}

}  // namespace kvferry::python
