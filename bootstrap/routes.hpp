// The table behind /route. No I/O and no clock.
#pragma once

#include <map>
#include <string>
#include <utility>

#include "bootstrap/protocol.hpp"

namespace kvferry::bootstrap {

struct Node {
  NodeFacts facts{};
  /// By DP group, and rank within the group.
  std::map<std::pair<std::int64_t, std::int64_t>, Address> ranks{};
};

class Routes {
 public:
  /// Long, because whoever registers by hand does not renew.
  static constexpr std::chrono::hours lifetime{1};
  static constexpr std::size_t max_nodes = 4096;

  /// The first registration fixes a node's sizes, and those that agree with it renew the node. Throws Error.
  void put(const Registration& registration, Time now);
  /// Null if there is none.
  [[nodiscard]] const Node* find(const std::string& name) const;
  void expire(Time now);

 private:
  struct Entry {
    Node node;
    Time expires;
  };

  std::map<std::string, Entry> nodes_;
};

}  // namespace kvferry::bootstrap
