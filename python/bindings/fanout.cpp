// Groups, and the fan-outs under way in them.
#include "kvferry/fanout.hpp"

#include <fmt/core.h>

#include <list>
#include <thread>

#include "embedding.hpp"
#include "gpu.hpp"
#include "kv.hpp"
#include "module.hpp"

namespace kvferry::python {
namespace {

class PyGroup;

struct PyGroupCompletion {
  [[nodiscard]] std::optional<Outcome> wait(Seconds timeout) const;

  Ref<PyGroup> group;
  GroupCompletion completion;
};

std::optional<NcclConfig> nccl_of(nb::handle value) {
  if (value.is_none()) return std::nullopt;
  Fields fields = fields_of<"Nccl">(value);
  NcclConfig nccl{fields.take<int>()};
  const auto communicator = fields.take_optional<std::uintptr_t>();
  const auto stream = fields.take_optional<std::uintptr_t>();
  if (communicator.has_value() != stream.has_value())
    refuse("borrow both a communicator and a stream, or neither");
  if (communicator) nccl.borrowed = {pointer_at<void>(*communicator), pointer_at<void>(*stream)};
  nccl.buffer_bytes = fields.take_optional<std::uint64_t>().value_or(nccl.buffer_bytes);
  return nccl;
}

class PyGroup {
 public:
  PyGroup(PyEngine& owner, std::string bootstrap, std::string name, std::uint32_t group_size,
          std::uint32_t own_rank, const Typed<"kvferry.Nccl">& nccl, double forming_timeout, double timeout)
      : life("group", &owner.life), size(group_size), rank(own_rank), engine_(owner) {
    const GroupConfig config{std::move(bootstrap),      std::move(name),  size, rank, nccl_of(nccl),
                             duration(forming_timeout), duration(timeout)};
    blocking(&life, [&, &engine = owner.get()] { group_ = std::make_unique<Group>(engine, config); });
  }
  PyGroup(const PyGroup&) = delete;
  PyGroup& operator=(const PyGroup&) = delete;

  // Nobody can want what is still open, and the interpreter's exit must not wait for other ranks.
  ~PyGroup() {
    if (life.end()) {
      const NoGil unlocked;
      const Interruptible at_once([] { return true; });
      group_.reset();
    } else {
      std::ignore = group_.release();
    }
    let_go();
  }

  void close() {
    if (!life.end() || std::exchange(closing_, true)) return;
    // That has interrupted any call under way. One that we are a signal handler of cannot be waited for, and
    // then the group goes with this object.
    if (busy_ == std::this_thread::get_id()) return;
    while (busy_) {
      const NoGil unlocked;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    blocking(nullptr, [this] { group_.reset(); });
    let_go();
  }

  void register_cache(const std::string& name, const LayoutValue& value) {
    const Turn turn(*this);
    Holds holds;
    group_->register_cache(name, bind_layout(*engine_, value, Use::write, holds).layout);
    caches_[name].swap(holds);
  }

  RequestValue share_of(const std::string& cache, const RequestValue& request) {
    const Turn turn(*this);
    return request_record(group_->share_of(cache, request_of(request)));
  }

  PyGroupCompletion broadcast(std::uint32_t root, const std::string& source, const Integers& source_blocks,
                              const std::string& destination, const Integers& destination_blocks,
                              const LayersValue& layers, std::uint64_t tag) {
    return start([&](Holds& holds) {
      hold_cache(source, holds);
      hold_cache(destination, holds);
      return [this,
              all = Broadcast{root, source, integers<std::uint32_t>(source_blocks, "source_blocks"),
                              destination, integers<std::uint32_t>(destination_blocks, "destination_blocks"),
                              layers_of(layers), tag}] { return group_->broadcast(all); };
    });
  }

  PyGroupCompletion replicate(const std::string& cache, const RequestValue& request,
                              const LayersValue& layers) {
    return start([&](Holds& holds) {
      hold_cache(cache, holds);
      return [&, whole = request_of(request), range = layers_of(layers)] {
        return group_->replicate(cache, whole, range);
      };
    });
  }

  PyGroupCompletion reassemble(const PyEmbeddingReceiver& receiver,
                               const Typed<"collections.abc.Iterable[kvferry.WholeItem]">& values) {
    return start([&](Holds& holds) {
      check_own(receiver);
      holds = receiver.holds;
      std::vector<WholeItem> items;
      for (const nb::handle value : values) items.push_back(whole_item_of(value, receiver.config, holds));
      return [&, items = std::move(items)] { return group_->reassemble(receiver.config, items); };
    });
  }

  PyPoll agree(const PyPoll& mine) {
    return PyPoll(collective([&] { return [this, poll = mine.get()] { return group_->agree(poll).poll; }; }));
  }

  template <class Kind, class Receiver>
  auto settle(const Receiver& receiver) {
    return settled_record(collective([&] {
      check_own(receiver);
      return [this, &side = receiver.template get<Kind>()] { return group_->settle(side); };
    }));
  }

  Typed<"kvferry.SharedGpuMemory"> share_gpu_memory(const TensorValue& value, const DTypeValue& dtype) {
    std::optional<Tensor> mine;
    const SharedGpuMemory shared = collective([&] {
      return [this, bytes = mine.emplace(value, Use::write, "tensor").bytes()] {
        return group_->share_gpu_memory(bytes);
      };
    });
    nb::list by_rank;
    for (const GpuMemory& memory : shared.by_rank) {
      by_rank.append(by_rank.size() == rank ? nb::object(value)
                                            : make_tensor(exported(memory, mine->producer().gpu), {}, dtype));
    }
    return record<"SharedGpuMemory">(name_of(shared.kind), by_rank);
  }

  /// Lets go of the tensors of fan-outs that have ended.
  void sweep() {
    std::list<Open> ended;
    while (!open_.empty()) {
      const GroupCompletion oldest = open_.front().completion;
      const std::uint64_t number = open_.front().number;
      if (const NoGil unlocked; oldest.memory_held()) return;
      if (!open_.empty() && open_.front().number == number) ended.splice(ended.end(), open_, open_.begin());
    }
  }

  Life life;
  const std::uint32_t size;
  const std::uint32_t rank;

 private:
  struct Open {
    std::uint64_t number;
    GroupCompletion completion;
    Holds holds;
    std::vector<std::shared_ptr<void>> memory;  // Of those, because their regions may be closed first.
  };

  /// A group takes one thread at a time.
  class Turn {
   public:
    explicit Turn(PyGroup& group) : group_(group) {
      group.life.check();
      if (group.busy_) refuse("another call of this group is still under way");
      group.busy_ = std::this_thread::get_id();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { group_.busy_.reset(); }

   private:
    PyGroup& group_;
  };

  /// `prepare` reads the arguments and returns the call. If it throws, the other ranks hear why.
  template <class Prepare>
  std::invoke_result_t<std::invoke_result_t<Prepare>> collective(Prepare prepare) {
    const Turn turn(*this);
    const auto call = [&] {
      try {
        return prepare();
      } catch (const Error& error) {
        group_->refuse(error.outcome());
        throw;
      } catch (const std::exception& error) {
        group_->refuse({Status::invalid_argument, error.what()});
        throw;
      }
    }();
    std::optional<decltype(call())> result;
    blocking(&life, [&] { result.emplace(call()); });
    return std::move(*result);
  }

  PyGroupCompletion start(auto prepare) {
    life.check();
    sweep();
    Holds holds;
    std::vector<std::shared_ptr<void>> memory;
    std::optional<GroupCompletion> completion;
    const auto keep = [&] {
      if (completion) open_.push_back({++started_, *completion, std::move(holds), std::move(memory)});
    };
    try {
      collective([&] {
        auto call = prepare(holds);
        for (const auto& hold : holds) memory.push_back(hold->memory);
        return [&completion, call = std::move(call)] { return completion.emplace(call()); };
      });
    } catch (...) {  // A signal handler may raise after the fan-out has started.
      keep();
      throw;
    }
    keep();
    return {*this, *completion};
  }

  void hold_cache(const std::string& name, Holds& holds) const {
    if (const auto found = caches_.find(name); found != caches_.end())
      holds.insert(holds.end(), found->second.begin(), found->second.end());
  }

  void check_own(const PyReceiver& receiver) const {
    receiver.life.check();
    if (&*receiver.engine != &*engine_) refuse("the receiver belongs to another engine than the group");
  }

  Place matrix_in(nb::handle value, const char* name, std::uint64_t rows, std::uint64_t width, DType dtype,
                  Holds& holds) const {
    const Tensor matrix(value, Use::write, name);
    matrix.expect_axes(2, "rows, width");
    if (matrix.length(0) != rows || matrix.length(1) != width || matrix.element_size() != size_of(dtype))
      refuse(fmt::format("{} must be {} x {} of {}", name, rows, width, to_string(dtype)));
    return engine_->place(matrix, matrix.bytes(), holds);
  }

  WholeItem whole_item_of(nb::handle value, const EmbeddingReceiverConfig& config, Holds& holds) const {
    Fields fields = fields_of<"WholeItem">(value);
    const LandedItem item = landed_item_of(fields.next());
    const Place rows =
        matrix_in(fields.next(), "WholeItem.rows", item.rows, config.hidden, config.dtype, holds);
    if (item.deepstack_levels == 0) return {item, rows.region, rows.offset};
    const Place deep = matrix_in(fields.next(), "WholeItem.deepstack", item.rows,
                                 std::uint64_t{config.hidden} * item.deepstack_levels, config.dtype, holds);
    return {item, rows.region, rows.offset, deep.region, deep.offset};
  }

  // A borrowed stream may yet run a failed fan-out, so what that touches is never freed.
  void let_go() {
    if (life.end()) sweep();
    static auto* const for_ever = new std::list<std::pair<Ref<PyEngine>, std::list<Open>>>;
    if (!open_.empty()) for_ever->emplace_back(engine_, std::exchange(open_, {}));
    std::exchange(caches_, {});
  }

  Ref<PyEngine> engine_;
  std::map<std::string, Holds> caches_;
  std::list<Open> open_;
  std::uint64_t started_ = 0;
  std::optional<std::thread::id> busy_;  // Whose call is under way.
  bool closing_ = false;
  std::unique_ptr<Group> group_;
};

std::optional<Outcome> PyGroupCompletion::wait(Seconds timeout) const {
  group->life.check_process();
  std::optional<Outcome> outcome;
  blocking(nullptr, [&, limit = duration(timeout)] { outcome = completion.wait(limit); });
  if (outcome) group->sweep();
  return outcome;
}

void bind_completion(nb::module_& module) {
  using Self = PyGroupCompletion;
  nb::class_<Self>(module, "GroupCompletion", "A fan-out under way, which may be awaited.")
      .def(
          "poll", [](const Self& self) -> MaybeOutcome { return to_python(self.wait(0)); },
          "The outcome, or None while it is under way.")
      .def(
          "wait", [](const Self& self, Seconds timeout) { return landed(self.wait(timeout)); },
          "timeout"_a = nb::none(),
          "True once it has landed; raises if it failed. After `timeout` (False) or Ctrl-C, it carries on.")
      .def(
          "memory_held",
          [](const Self& self) {
            self.group->life.check_process();
            const NoGil unlocked;
            return self.completion.memory_held();
          },
          "True until there is an outcome or, after a failure on a borrowed stream, until that has run.")
      .def("__await__", [](nb::pointer_and_handle<Self> self) -> Awaited {
        return python_name<"fan_out", "kvferry._awaiting">()(self.h).attr("__await__")();
      });
}

double seconds(std::chrono::duration<double> time) { return time.count(); }

}  // namespace

void bind_fanout(nb::module_& module) {
  bind_completion(module);
  const GroupConfig defaults;
  nb::class_<PyGroup> group(
      module, "Group",
      "The ranks of a node. All make the same collective calls in the same order.\n\n"
      "After a lost rank, a timeout or Ctrl-C in a call, every later call fails: form another.");
  group
      .def(nb::init<PyEngine&, std::string, std::string, std::uint32_t, std::uint32_t,
                    const Typed<"kvferry.Nccl">&, double, double>(),
           "engine"_a, "bootstrap"_a, "name"_a, nb::kw_only(), "size"_a, "rank"_a, "nccl"_a = nb::none(),
           "forming_timeout"_a = seconds(defaults.forming_timeout), "timeout"_a = seconds(defaults.timeout),
           "Returns once all ranks have met at the server. Without `nccl`, bytes cross the engine's own "
           "links.")
      .def_ro("size", &PyGroup::size, "How many ranks it has.")
      .def_ro("rank", &PyGroup::rank, "This one.")
      .def("register_cache", &PyGroup::register_cache, "name"_a, "layout"_a,
           "Names a cache, in place of any of that name, and keeps its tensors alive.")
      .def("share_of", &PyGroup::share_of, "cache"_a, "request"_a,
           "The request with only this rank's share of its pages: stage that, and `replicate` once it has "
           "landed.")
      .def("broadcast", &PyGroup::broadcast, "root"_a, "source"_a, "source_blocks"_a, "destination"_a,
           "destination_blocks"_a, nb::kw_only(), "layers"_a = nb::none(), "tag"_a = 0,
           "Copies blocks of the root's `source` cache to the other ranks' `destination`. Ranks that give\n"
           "different tags are refused.")
      .def("reassemble", &PyGroup::reassemble, "receiver"_a, "items"_a,
           "Gives every rank all rows of landed items. Release their slots once that has ended.")
      .def("replicate", &PyGroup::replicate, "cache"_a, "request"_a, nb::kw_only(), "layers"_a = nb::none(),
           "Gives every rank the others' shares. `request` is the whole one that `share_of` was given.")
      .def("agree", &PyGroup::agree, "poll"_a,
           "Reduces the ranks' polls, for callers that have no all-reduce.")
      .def("settle", &PyGroup::settle<EmbeddingReceiver, PyEmbeddingReceiver>, "receiver"_a,
           "Polls, agrees and settles. A failed request has the same outcome on all ranks.")
      .def("settle", &PyGroup::settle<KvReceiver, PyKvReceiver>, "receiver"_a)
      .def("share_gpu_memory", &PyGroup::share_gpu_memory, "tensor"_a, "dtype"_a = "uint8",
           "Maps every other rank's tensor for this one's GPU, flat and as `dtype`. This rank's entry is "
           "`tensor`.");
  def_close<PyGroup>(group, "Waits for the open fan-outs, and leaves. Close all ranks together.");
}

}  // namespace kvferry::python
