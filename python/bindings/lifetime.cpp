#include "lifetime.hpp"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace kvferry::python {
namespace {

unsigned forks = 0;
[[maybe_unused]] const int counting_forks = pthread_atfork(nullptr, nullptr, [] { ++forks; });

// Before 3.14, Python ends a thread that asks for the GIL too late by unwinding it, which aborts the process
// at the first destructor or noexcept frame. So the thread stops here instead, as it does from 3.14 on.
[[gnu::noinline]] void take_gil(PyThreadState* state) {
  struct StopIfUnwound {
    bool unwound = true;
    ~StopIfUnwound() {
      while (unwound) pause();
    }
  } stop;
  PyEval_RestoreThread(state);
  stop.unwound = false;
}

}  // namespace

NoGil::~NoGil() { take_gil(state_); }

bool NoGil::signal_raised() const {
  if (syscall(SYS_gettid) != getpid()) return false;  // Only the main thread runs handlers.
  take_gil(state_);
  const bool raised = PyErr_CheckSignals() != 0;
  PyEval_SaveThread();
  return raised;
}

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
