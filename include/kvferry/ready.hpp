// Lets a chunk be sent before its source has been written. Threads: any.
#pragma once

#include <functional>
#include <memory>

#include "kvferry/export.hpp"

namespace kvferry {

/// Nothing is read from a chunk that carries one until it is set. The room's deadline runs meanwhile.
/// Copies are the same signal, and any number of chunks may share it.
class KVFERRY_API Ready {
 public:
  Ready();

  /// Call it after the last store to the source.
  void set() const;
  [[nodiscard]] bool is_set() const;
  /// Calls back once: now if it is set, and otherwise inside set().
  void then(std::function<void()> callback) const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kvferry
