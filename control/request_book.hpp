// Staged requests, and the agreement between ranks on what has become of them.
#pragma once

#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvferry/room.hpp"

namespace kvferry::control {

/// An item is known here only by its position in its request.
class RequestBook {
 public:
  /// What settling did to one request.
  struct Settlement {
    RequestId request = 0;
    std::size_t first_item = 0;  ///< Items from here
    std::size_t end_item = 0;    ///< to here are handed out now.
    std::optional<Outcome> ending{};
  };

  /// Throws Error if the id is staged.
  void stage(RequestId request, std::size_t items);
  void on_landed(RequestId request, std::size_t item);
  /// False if the request is not staged, or has failed before: the first reason counts.
  bool fail(RequestId request, const Outcome& outcome);

  [[nodiscard]] Poll poll() const;
  /// Throws Error, and changes nothing, if `agreed` claims more than we have.
  std::vector<Settlement> settle(const Poll& agreed);

 private:
  struct Request {
    RequestId id = 0;
    std::vector<bool> landed{};
    std::size_t leading = 0;  // Items that have landed, from the first on.
    std::size_t handed_out = 0;
    std::optional<Outcome> failure{};
    std::uint64_t last_checked = 0;
  };

  void check(const Poll& agreed);

  std::list<Request> in_order_;
  std::unordered_map<RequestId, std::list<Request>::iterator> by_id_;
  std::uint64_t checks_ = 0;
};

}  // namespace kvferry::control
