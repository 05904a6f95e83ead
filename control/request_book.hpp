// Staged requests, and the agreement between ranks on what has become of them.
#pragma once

#include <list>
#include <optional>
#include <unordered_map>
#include <vector>

#include "kvferry/room.hpp"

namespace kvferry::control {

/// Throws Error unless the poll's three lists are equally long.
void check_lengths(const Poll& poll);

/// An item is known here only by its position in its request.
class RequestBook {
 public:
  /// What settling did to one request.
  struct Settlement {
    RequestId request = 0;
    std::size_t first_item = 0;  ///< Items from here
    std::size_t end_item = 0;    ///< to here are handed out now.
    std::optional<Outcome> ending{};
    bool failed_elsewhere = false;  ///< Its rooms here must stop, whether or not it ends now.
    bool held = false;
    bool failed_here = false;
  };

  /// How a request ends.
  enum class Ending : std::uint8_t {
    with_items,  ///< When its items have landed, or at once when it fails: the memory is the intake's own.
    when_quiet,  ///< Either way, only after on_quiet(): the memory goes back to the caller.
  };

  static Outcome failed_elsewhere() { return {Status::failed, "the request failed on another rank"}; }

  explicit RequestBook(Ending ending) : ending_(ending) {}

  /// Throws Error if the id is staged.
  void stage(RequestId request, std::size_t items);
  void on_landed(RequestId request, std::size_t item);
  /// Its rooms have all left, and whether that made their memory safe.
  void on_quiet(RequestId request, bool safe);
  /// False if the request is not staged, or has failed before: the first reason counts.
  bool fail(RequestId request, const Outcome& outcome, bool hearsay = false);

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
    bool failed_here = false;
    bool quiet = false;
    bool safe = true;
    std::uint64_t last_checked = 0;

    [[nodiscard]] bool complete() const { return quiet && leading == landed.size(); }
  };

  [[nodiscard]] std::int32_t count_of(const Request& request) const;
  void check(const Poll& agreed);

  const Ending ending_;
  std::list<Request> in_order_;
  std::unordered_map<RequestId, std::list<Request>::iterator> by_id_;
  std::uint64_t checks_ = 0;
};

}  // namespace kvferry::control
