#pragma once

#include <chrono>
#include <cstddef>
#include <memory>

#include "kvferry/config.hpp"
#include "support/counters.hpp"
#include "transport/lane.hpp"
#include "transport/verbs/device.hpp"

namespace kvferry::verbs {

/// A drain that takes this many of the device's ticks has failed. Ticks stand still while the process does.
inline constexpr int max_drain_ticks = std::chrono::seconds(5) / Reactor::tick_period;

/// `port_index` is the port's place in a region's keys. Throws Error.
std::shared_ptr<DirectLane> make_lane(const Port& port, std::size_t port_index, const VerbsConfig& config,
                                      Counters& counters);

}  // namespace kvferry::verbs
