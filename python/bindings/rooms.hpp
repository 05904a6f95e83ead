// What the senders, and the receivers, of both kinds share.
#pragma once

#include <unordered_map>

#include "engine.hpp"
#include "kvferry/room.hpp"

namespace kvferry::python {

/// A Poll whose codes and counts lie side by side, so that one all-reduce covers both.
struct PyPoll {
  explicit PyPoll(Poll poll);
  [[nodiscard]] Poll get() const;

  std::vector<RequestId> requests;
  std::vector<std::int32_t> numbers;
};

/// `Base` is RoomSender or RoomReceiver.
template <class Base>
class PySide {
 public:
  PySide(const PySide&) = delete;
  PySide& operator=(const PySide&) = delete;
  ~PySide() { close_side(); }

  /// Throws Error once it is closed.
  template <class Kind = Base>
  [[nodiscard]] Kind& get() const {
    life.check();
    return static_cast<Kind&>(*side_);
  }

  Ref<PyEngine> engine;
  Life life;
  Holds holds;  ///< Of its pool or cache.

 protected:
  PySide(PyEngine& owner, const char* what) : engine(owner), life(what, &owner.life) {}

  template <class Kind>
  void open(const auto& config) {
    side_ = std::shared_ptr<Kind>(new Kind(engine->get(), config), Dispose());
  }

  /// Whether its memory is now out of use.
  bool close_side() {
    if (!life.end() || !side_) return false;
    const NoGil unlocked;
    side_->close();
    return true;
  }

  std::shared_ptr<Base> side_;
};

class PySender : public PySide<RoomSender> {
 public:
  PySender(const PySender&) = delete;
  PySender& operator=(const PySender&) = delete;
  ~PySender() { close(); }

  void close();
  bool begin(RoomId room);
  Typed<"list[kvferry.Concluded]"> concluded();

 protected:
  explicit PySender(PyEngine& owner) : PySide(owner, "sender") {}

  /// Keeps a source until its room has been reported.
  void hold_for(RoomId room, Holds& sources);

 private:
  std::unordered_map<RoomId, Holds> open_;
};

class PyReceiver : public PySide<RoomReceiver> {
 public:
  void close();
  /// `agreed`, or this rank's own poll if it is the only rank.
  [[nodiscard]] Poll agreement(const PyPoll* agreed) const;

 protected:
  explicit PyReceiver(PyEngine& owner) : PySide(owner, "receiver") {}

  bool alone_ = true;
};

}  // namespace kvferry::python
