// An engine's settings, from the arguments and variables that Mooncake's users give.
#pragma once

#include <string>
#include <string_view>

#include "kvferry/address_engine.hpp"
#include "kvferry/config.hpp"

namespace kvferry {

/// Throws Error, naming the variable that has a bad value.
EngineConfig mooncake_settings(const AddressEngineConfig& given);

/// HOST:PORT for a session id, in which the port is whatever follows the last colon.
std::string session_address(std::string_view session);

}  // namespace kvferry
