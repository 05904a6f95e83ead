// Which KV bytes go from one prefill rank to each decode rank: a pure function of the two layouts, the chunks
// and the grants.
#pragma once

#include <memory>

#include "control/sending_rooms.hpp"
#include "kvferry/kv.hpp"

namespace kvferry::control {

/// `layout` has passed checked(). Throws Error if the chunk's pages or layers are not the layout's.
Chunk plan_kv(std::shared_ptr<const KvLayout> layout, const KvChunk& chunk);

}  // namespace kvferry::control
