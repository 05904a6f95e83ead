#include "rooms.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "module.hpp"

namespace kvferry::python {
namespace {

constexpr std::array awaiting_names{"other_side", "space", "data", "bytes", "stop"};

Poll poll_of(std::vector<RequestId> requests, std::vector<std::int32_t> codes,
             std::vector<std::int32_t> landed) {
  const Poll poll{std::move(requests), std::move(codes), std::move(landed)};
  return agree(poll, poll);  // Checks the lengths.
}

nb::object numbers_of(nb::pointer_and_handle<PyPoll> self) {
  return nb::cast(
      nb::ndarray<nb::array_api, std::int32_t>(self.p->numbers.data(), {2, self.p->requests.size()}, self.h));
}

void bind_poll(nb::module_& module) {
  using Numbers = std::vector<std::int32_t>;
  nb::class_<PyPoll> poll(module, "Poll",
                          "The state of every staged request, in staging order. Ranks reduce it by MIN.\n\n"
                          "Through DLPack it is a writable int32 array of two rows, `codes` and `landed`:\n"
                          "`all_reduce(torch.from_dlpack(poll), ReduceOp.MIN)` reduces it in place.");
  poll.def(
          "__init__",
          [](PyPoll* self, std::vector<RequestId> requests, Numbers codes, Numbers landed) {
            new (self) PyPoll(poll_of(std::move(requests), std::move(codes), std::move(landed)));
          },
          "requests"_a, "codes"_a, "landed"_a, "From lists that were reduced elsewhere.")
      .def_ro("requests", &PyPoll::requests, "Their ids.")
      .def_prop_ro(
          "codes", [](const PyPoll& self) { return self.get().codes; },
          "For each: 0 failed, 1 receiving or 2 landed.")
      .def_prop_ro(
          "landed", [](const PyPoll& self) { return self.get().landed; },
          "For each: how many of its leading items or layers have landed.")
      .def("__len__", [](const PyPoll& self) { return self.requests.size(); })
      .def("__repr__",
           [](const PyPoll& self) {
             const Poll all = self.get();
             return fmt::format("Poll({}, {}, {})", all.requests, all.codes, all.landed);
           })
      .def(
          "__reduce__", [](const PyPoll& self) -> Typed<"tuple[typing.Any, ...]"> {
            const Poll all = self.get();
            return nb::make_tuple(nb::type<PyPoll>(), nb::make_tuple(all.requests, all.codes, all.landed));
          })
      .def(
          "__dlpack__",
          [](nb::pointer_and_handle<PyPoll> self, const nb::kwargs& options) -> Typed<"typing.Any"> {
            return numbers_of(self).attr("__dlpack__")(**options);
          },
          nb::sig("def __dlpack__(self, **options: typing.Any) -> typing.Any"))
      .def(
          "__dlpack_device__", [](const PyPoll&) -> Typed<"tuple[int, int]"> {
            return nb::make_tuple(nb::device::cpu::value, 0);
          });
  module.def(
      "agree",
      [](const Typed<"collections.abc.Iterable[Poll]">& polls) {
        std::optional<Poll> agreed;
        for (const nb::handle each : polls) {
          const Poll next = as<PyPoll*>(each, "each poll")->get();
          agreed = agree(next, agreed.value_or(next));
        }
        if (!agreed) refuse("there are no polls to agree on");
        return PyPoll(*agreed);
      },
      "polls"_a, "Reduces the ranks' polls by MIN, for a caller that can see them all.");
}

template <class Side>
void def_waits(nb::class_<Side>& type, const char* doc) {
  type.def(
          "wait",
          [](const Side& self, Seconds timeout) {
            auto& side = self.get();
            return timed_wait(self.life, timeout, [&](auto limit) { return side.wait(limit); });
          },
          "timeout"_a = nb::none(), doc)
      .def(
          "wait_async",
          [](nb::pointer_and_handle<Side> self,
             Seconds timeout) -> Typed<"collections.abc.Coroutine[typing.Any, None, bool]"> {
            return awaited(self.h, "wait", timeout);
          },
          "timeout"_a = nb::none(), "As `wait`, to be awaited.")
      .def(
          "fileno", [](const Side& self) { return self.get().descriptor(); },
          "Readable while `wait` would return at once. Poll it; do not read or close it.")
      .def(
          "open_rooms", [](const Side& self) -> Typed<"dict[int, kvferry.Awaiting]"> {
            nb::dict rooms;
            for (const auto& [room, awaiting] : self.get().open_rooms())
              rooms[nb::int_(room)] = awaiting_names.at(static_cast<std::size_t>(awaiting));
            return rooms;
          },
          "What each room is waiting for.");
}

}  // namespace

PyPoll::PyPoll(Poll poll) : requests(std::move(poll.requests)), numbers(std::move(poll.codes)) {
  numbers.insert(numbers.end(), poll.landed.begin(), poll.landed.end());
}

Poll PyPoll::get() const {
  const auto middle = numbers.begin() + std::ssize(requests);
  return {requests, {numbers.begin(), middle}, {middle, numbers.end()}};
}

void PySender::close() {
  if (!close_side()) return;
  std::exchange(open_, {});
  std::exchange(holds, {});
}

bool PySender::begin(RoomId room) {
  if (!get().begin(room)) return false;
  open_.try_emplace(room);
  return true;
}

void PySender::hold_for(RoomId room, Holds& sources) {
  const auto found = open_.find(room);
  if (found != open_.end()) std::ranges::move(sources, std::back_inserter(found->second));
}

Typed<"list[kvferry.Concluded]"> PySender::concluded() {
  life.check_process();
  return list_of(side_->concluded(), [&](const Concluded& ended) {
    const auto sources = open_.extract(ended.room);  // Dropping them lets other threads in.
    return record<"Concluded">(ended.room, to_python(ended.outcome), to_python(ended.transport));
  });
}

void PyReceiver::close() {
  if (close_side()) std::exchange(holds, {});
}

Poll PyReceiver::agreement(const PyPoll* agreed) const {
  if (agreed != nullptr) return agreed->get();
  if (!alone_) refuse("this receiver has other ranks, so settle needs their polls, reduced by MIN");
  return get().poll();
}

void bind_rooms(nb::module_& module) {
  bind_poll(module);

  nb::class_<PySender> sender(module, "RoomSender", "What both senders share. An engine has one at a time.");
  sender
      .def("begin", &PySender::begin, "room"_a,
           "Opens a room, which `concluded` will report once. False if this sender has begun it before.")
      .def(
          "fail",
          [](const PySender& self, RoomId room, std::string reason) {
            self.get().fail(room, std::move(reason));
          },
          "room"_a, "reason"_a, "Gives up on a room, and tells its receivers why.")
      .def("concluded", &PySender::concluded,
           "Takes the rooms that have ended, and lets go of their tensors. It works after `close` too.");
  def_waits(sender, "Blocks until `concluded` has something. False after `timeout` seconds.");
  def_close<PySender>(sender, "Cancels its rooms, and waits until their sources are out of use.");

  nb::class_<PyReceiver> receiver(module, "RoomReceiver", "What both receivers share.");
  receiver.def(
              "poll", [](const PyReceiver& self) { return PyPoll(self.get().poll()); }, "This rank's view.")
      .def(
          "cancel", [](const PyReceiver& self, RequestId request) { self.get().cancel(request); },
          "request"_a, "The request polls as failed from now on, and settling ends it.");
  def_waits(receiver,
            "Blocks until a request has made progress or failed since the last poll. False after `timeout`\n"
            "seconds. Other ranks' progress does not end the wait.");
  def_close<PyReceiver>(receiver, "Cancels its requests, and waits until nothing can write their memory.");
}

}  // namespace kvferry::python
