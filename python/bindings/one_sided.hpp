#pragma once

#include "engine.hpp"

namespace kvferry::python {

struct PyPeer {
  Ref<PyEngine> engine;
  Peer peer;
};

}  // namespace kvferry::python
