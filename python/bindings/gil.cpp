#include "gil.hpp"

#include <sys/syscall.h>
#include <unistd.h>

namespace kvferry::python {
namespace {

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

}  // namespace kvferry::python
