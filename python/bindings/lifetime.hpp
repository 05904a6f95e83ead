// Waiting without the GIL, and what closing, forking and the interpreter's exit do to an object.
#pragma once

#include <atomic>
#include <memory>

#include "gil.hpp"
#include "kvferry/interrupt.hpp"
#include "values.hpp"

namespace kvferry::python {

/// How many forks lie between this process and the one that imported the module.
unsigned generation();

/// Whether an object may still be used.
class Life {
 public:
  explicit Life(const char* what, const Life* engine = nullptr) : what_(what), engine_(engine) {}

  /// Throws Error in a forked child, which has none of the threads.
  void check_process() const;
  /// Also throws once it is closed.
  void check() const;
  /// Also throws once its engine is closed.
  void check_with_engine() const;
  /// Whether waiting is pointless. Needs no GIL.
  [[nodiscard]] bool over() const { return closed_ || (engine_ != nullptr && engine_->over()); }
  /// False in a forked child, where there is nothing to close.
  [[nodiscard]] bool end();

 private:
  const char* what_;
  const Life* engine_;
  unsigned generation_ = generation();
  std::atomic<bool> closed_ = false;
};

/// Destroys without the GIL, because destructors wait. A forked child leaks instead.
struct Dispose {
  unsigned born = generation();

  void operator()(auto* object) const {
    if (born != generation()) return;
    const NoGil unlocked;
    delete object;
  }
};

template <class T>
using Owned = std::unique_ptr<T, Dispose>;

/// Keeps another bound object alive.
template <class T>
class Ref {
 public:
  Ref(T& value) : owner_(nb::find(value)), value_(&value) {}

  T* operator->() const { return value_; }
  T& operator*() const { return *value_; }

 private:
  nb::object owner_;
  T* value_;
};

/// Runs `call` without the GIL. It is interrupted when `life`, if given, is over, or a signal handler raises;
/// that exception then replaces whatever the call gave.
void blocking(const Life* life, auto call) {
  try {
    const NoGil unlocked;
    const Interruptible interruptible(
        [life, &unlocked] { return (life != nullptr && life->over()) || unlocked.signal_raised(); });
    call();
  } catch (const Error&) {
    if (PyErr_Occurred() == nullptr) throw;
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
}

/// Runs `wait(milliseconds)`, which says whether what it waits for came. Throws Error if that cannot be,
/// because something was closed.
bool timed_wait(const Life& life, Seconds timeout, auto wait) {
  life.check();
  const std::chrono::milliseconds limit = duration(timeout);
  bool came = wait(std::chrono::milliseconds(0));  // Giving up the GIL can cost 5 ms to get it back.
  if (!came && limit.count() > 0) blocking(&life, [&] { came = wait(limit); });
  if (!came) life.check_with_engine();
  return came;
}

/// A coroutine that calls `self.method(0)` whenever `self.fileno()` is readable, until the result is true.
nb::object awaited(nb::handle self, const char* method, Seconds timeout);

}  // namespace kvferry::python
