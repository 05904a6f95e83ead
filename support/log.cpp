#include "support/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cstdlib>

#include "kvferry/outcome.hpp"
#include "support/text.hpp"

namespace kvferry::log {
namespace {

// Kept out of spdlog's registry, which belongs to the host program, and never destroyed, because an engine's
// threads may outlive static destructors.
spdlog::logger& logger() {
  static spdlog::logger* const instance = [] {
    auto* made = new spdlog::logger("kvferry", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_level(spdlog::level::warn);
    const char* setting = std::getenv("KVFERRY_LOG_LEVEL");
    const std::string name = folded(setting != nullptr ? setting : "");
    const auto level = spdlog::level::from_str(name);
    if (level != spdlog::level::off || name == "off") {
      made->set_level(level);
    } else if (!name.empty()) {
      made->warn("KVFERRY_LOG_LEVEL is '{}'; use debug, info, warning or off", printable(name));
    }
    return made;
  }();
  return *instance;
}

spdlog::level::level_enum to_spdlog(Level level) {
  if (level == Level::debug) return spdlog::level::debug;
  return level == Level::info ? spdlog::level::info : spdlog::level::warn;
}

}  // namespace

bool enabled(Level level) { return logger().should_log(to_spdlog(level)); }

void write(Level level, std::string_view message) { logger().log(to_spdlog(level), printable(message)); }

}  // namespace kvferry::log
