#pragma once

#include <Python.h>

namespace kvferry::python {

/// As nb::gil_scoped_release, but a daemon thread that wakes during the interpreter's exit does not abort it.
class NoGil {
 public:
  NoGil() : state_(PyEval_SaveThread()) {}
  NoGil(const NoGil&) = delete;
  NoGil& operator=(const NoGil&) = delete;
  ~NoGil();

  /// Runs Python's signal handlers. True if one raised, and then its exception is set.
  [[nodiscard]] bool signal_raised() const;

 private:
  PyThreadState* state_;
};

}  // namespace kvferry::python
