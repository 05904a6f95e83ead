// The whole API. Threads: each header below says which may call it.
#pragma once

#include "kvferry/bootstrap.hpp"
#include "kvferry/embedding.hpp"
#include "kvferry/engine.hpp"
#include "kvferry/fanout.hpp"
#include "kvferry/gpu.hpp"
#include "kvferry/gpu_mover.hpp"
#include "kvferry/interrupt.hpp"
#include "kvferry/kv.hpp"
#include "kvferry/vmm.hpp"
