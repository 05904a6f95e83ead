#pragma once

#include <string>
#include <vector>

#include "bootstrap/protocol.hpp"
#include "support/secret.hpp"

namespace kvferry::bootstrap {

/// Blocks until every rank of the group has come, and gives their cards by rank. The server need not be up
/// yet. Throws Error.
std::vector<std::string> meet(const Address& server, const Secret& secret, const Attendance& attendance,
                              Time deadline);

}  // namespace kvferry::bootstrap
