// Batches, peers and completions.
#include "one_sided.hpp"

#include <fmt/core.h>
#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <system_error>

#include "module.hpp"

namespace kvferry::python {
namespace {

using RemoteValue = Typed<"kvferry.RemoteRegion">;

RemoteRegion remote_of(nb::handle value) {
  Fields fields = fields_of<"RemoteRegion">(value);
  return {fields.take<RegionId>(), fields.take<std::uint64_t>(), fields.take<std::uint64_t>()};
}

nb::object remote_record(const RemoteRegion& region) {
  return record<"RemoteRegion">(region.id, region.size, region.address, text(region.name));
}

Repeat repeat_of(nb::handle value) {
  Fields fields = fields_of<"Repeat">(value);
  return {fields.take<std::uint32_t>(), fields.take<std::uint64_t>(), fields.take<std::uint64_t>()};
}

PageField field_of(nb::handle value) {
  Fields fields = fields_of<"PageField">(value);
  PageField field{fields.take<PyRegion*>()->local(), remote_of(fields.next())};
  for (std::uint64_t* number : {&field.length, &field.local_stride, &field.remote_stride, &field.local_offset,
                                &field.remote_offset}) {
    *number = fields.take<std::uint64_t>();
  }
  field.outer = repeat_of(fields.next());
  field.inner = repeat_of(fields.next());
  return field;
}

class PyBatch {
 public:
  [[nodiscard]] std::shared_ptr<const Batch> share() const { return batch_; }

  PyBatch& add(const PyRegion& local, const RemoteValue& remote, std::uint64_t local_offset,
               std::uint64_t remote_offset, std::optional<std::uint64_t> length) {
    const LocalRegion mine = local.local();
    const RemoteRegion theirs = remote_of(remote);
    if (!length && local_offset > mine.size) {
      throw Error(Status::out_of_bounds,
                  fmt::format("offset {} lies past a region of {} bytes", local_offset, mine.size));
    }
    own().add(mine, theirs, Copy{local_offset, remote_offset, length.value_or(mine.size - local_offset)});
    return *this;
  }

  PyBatch& add_spans(const PyRegion& local, const RemoteValue& remote, const Integers& local_offsets,
                     const Integers& remote_offsets, const Integers& lengths) {
    const auto mine = integers<std::uint64_t>(local_offsets, "local_offsets");
    const auto theirs = integers<std::uint64_t>(remote_offsets, "remote_offsets");
    const auto sizes = integers<std::uint64_t>(lengths, "lengths");
    if (mine.size() != theirs.size() || mine.size() != sizes.size()) {
      refuse(fmt::format("there are {} local offsets, {} remote offsets and {} lengths", mine.size(),
                         theirs.size(), sizes.size()));
    }
    std::vector<Copy> copies(sizes.size());
    for (std::size_t i = 0; i < copies.size(); ++i) copies[i] = {mine[i], theirs[i], sizes[i]};
    const RemoteRegion target = remote_of(remote);
    own().add(local.local(), target, copies);
    return *this;
  }

  PyBatch& add_pages(const Integers& local_pages, const Integers& remote_pages,
                     const Typed<"collections.abc.Iterable[kvferry.PageField]">& fields) {
    std::vector<PageField> all;
    for (const nb::handle field : fields) all.push_back(field_of(field));
    const auto mine = integers<std::uint32_t>(local_pages, "local_pages");
    const auto theirs = integers<std::uint32_t>(remote_pages, "remote_pages");
    own().add_pages(mine, theirs, all);
    return *this;
  }

 private:
  // Another thread may be writing with it.
  Batch& own() {
    if (batch_.use_count() > 1) batch_ = std::make_shared<Batch>(*batch_);
    return *batch_;
  }

  std::shared_ptr<Batch> batch_ = std::make_shared<Batch>();
};

struct PyCompletion {
  [[nodiscard]] const Completion& get() const {
    engine->life.check_process();
    return completion;
  }

  // Closing the engine gives every transfer its outcome, so only a signal interrupts this.
  [[nodiscard]] bool wait(Seconds timeout) const {
    const std::chrono::milliseconds limit = duration(timeout);
    std::optional<Outcome> outcome = get().poll();
    if (!outcome && limit.count() > 0) blocking(nullptr, [&] { outcome = completion.wait(limit); });
    return landed(outcome);
  }

  Ref<PyEngine> engine;
  Completion completion;
};

/// Tells an event loop which transfers have ended. The engine's threads ring it, without the GIL.
class Bell {
 public:
  std::uint64_t ring_after(const PyCompletion& completion) {
    completion.get().then([state = state_, ticket = ++last_ticket_] {
      const std::lock_guard lock(state->mutex);
      if (state->rung.empty()) eventfd_write(state->descriptor, 1);
      state->rung.push_back(ticket);
    });
    return last_ticket_;
  }

  std::vector<std::uint64_t> take() {
    const std::lock_guard lock(state_->mutex);
    eventfd_t count = 0;
    eventfd_read(state_->descriptor, &count);
    return std::exchange(state_->rung, {});
  }

  [[nodiscard]] int descriptor() const { return state_->descriptor; }

 private:
  struct State {
    State() : descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
      if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "cannot make an eventfd");
    }
    ~State() { close(descriptor); }

    const int descriptor;
    std::mutex mutex;
    std::vector<std::uint64_t> rung;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
  std::uint64_t last_ticket_ = 0;
};

TransferOptions options_of(const PyPeer& peer, std::string_view notification, Seconds timeout) {
  peer.engine->life.check();
  return {std::string(notification), timeout ? std::optional(duration(timeout)) : std::nullopt};
}

void transfer(const PyPeer& self, decltype(&Peer::write) call, const PyBatch& batch,
              const TransferOptions& options) {
  const std::shared_ptr<const Batch> shared = batch.share();
  Outcome outcome;
  blocking(nullptr, [&] { outcome = (self.peer.*call)(*shared, options); });
  if (!outcome.landed()) throw Error(outcome);
}

auto ask(const PyPeer& self, auto question) {
  self.engine->life.check();
  decltype(question(self.peer)) answer{};
  blocking(nullptr, [&] { answer = question(self.peer); });
  return answer;
}

void bind_peer(nb::module_& module) {
  nb::class_<PyPeer>(module, "Peer",
                     "Another engine. Transfers that are open together may land in any order.")
      .def(
          "regions", [](const PyPeer& self) -> Typed<"list[kvferry.RemoteRegion]"> {
            return list_of(ask(self, [](const Peer& peer) { return peer.regions(); }), remote_record);
          },
          "Its regions, oldest first.")
      .def(
          "region",
          [](const PyPeer& self, std::string_view name) -> RemoteValue {
            return remote_record(ask(self, [&](const Peer& peer) { return peer.region(name); }));
          },
          "name"_a, "Its newest region of that name.")
      .def(
          "transport",
          [](const PyPeer& self) -> TransportName {
            return to_python(ask(self, [](const Peer& peer) { return peer.transport(); }));
          },
          "Connects, and gives the transport in use.")
      .def(
          "write",
          [](const PyPeer& self, const PyBatch& batch, std::string_view notification, Seconds timeout) {
            transfer(self, &Peer::write, batch, options_of(self, notification, timeout));
          },
          "batch"_a, nb::kw_only(), "notification"_a = "", "timeout"_a = nb::none(),
          "Copies local to remote, or raises. The peer gets a `notification` once the bytes are in place.\n\n"
          "A timeout or Ctrl-C cuts the link. Either way, the local memory is out of use when the call ends.")
      .def(
          "read",
          [](const PyPeer& self, const PyBatch& batch, Seconds timeout) {
            transfer(self, &Peer::read, batch, options_of(self, {}, timeout));
          },
          "batch"_a, nb::kw_only(), "timeout"_a = nb::none(), "As `write`, from remote to local.")
      .def(
          "start_write",
          [](const PyPeer& self, const PyBatch& batch, std::string_view notification, Seconds timeout) {
            const TransferOptions options = options_of(self, notification, timeout);
            return PyCompletion{self.engine, self.peer.start_write(*batch.share(), options)};
          },
          "batch"_a, nb::kw_only(), "notification"_a = "", "timeout"_a = nb::none(),
          "As `write`, without waiting.")
      .def(
          "start_read",
          [](const PyPeer& self, const PyBatch& batch, Seconds timeout) {
            const TransferOptions options = options_of(self, {}, timeout);
            return PyCompletion{self.engine, self.peer.start_read(*batch.share(), options)};
          },
          "batch"_a, nb::kw_only(), "timeout"_a = nb::none(), "As `read`, without waiting.");
}

}  // namespace

void bind_one_sided(nb::module_& module) {
  constexpr auto itself = nb::rv_policy::none;
  nb::class_<PyBatch>(module, "Batch", "What to copy, in bytes. It can be used again, and its calls chain.")
      .def(nb::init<>(), "Starts empty.")
      .def("add", &PyBatch::add, itself, "local"_a, "remote"_a, nb::kw_only(), "local_offset"_a = 0,
           "remote_offset"_a = 0, "length"_a = nb::none(),
           "One copy, by default of the rest of the local region.")
      .def("add_spans", &PyBatch::add_spans, itself, "local"_a, "remote"_a, "local_offsets"_a,
           "remote_offsets"_a, "lengths"_a, "Many copies between two regions.")
      .def(
          "add_pages", &PyBatch::add_pages, itself, "local_pages"_a, "remote_pages"_a, "fields"_a,
          "Every field of every pair of pages. It costs what the lists cost, however many pieces they make.");

  nb::class_<PyCompletion>(
      module, "Completion",
      "A write or read under way, which may be awaited. Its memory is in use until it has an "
      "outcome.")
      .def(
          "poll", [](const PyCompletion& self) -> MaybeOutcome { return to_python(self.get().poll()); },
          "The outcome, or None while it is under way.")
      .def("wait", &PyCompletion::wait, "timeout"_a = nb::none(),
           "True once it has landed; raises if it failed. After `timeout` (False) or Ctrl-C, it carries on.")
      .def("__await__", [](nb::pointer_and_handle<PyCompletion> self) -> Awaited {
        return python_name<"transfer", "kvferry._awaiting">()(self.h).attr("__await__")();
      });

  nb::class_<Bell>(module, "_Bell")
      .def(nb::init<>())
      .def("ring_after", &Bell::ring_after, "completion"_a)
      .def("take", &Bell::take)
      .def("fileno", &Bell::descriptor);
  bind_peer(module);
}

}  // namespace kvferry::python
