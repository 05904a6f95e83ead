// The driver is the encode rank, with an embedded server. A room's bytes are the pattern of its id when they
// are to be checked, so stale ones never pass.
#include <algorithm>
#include <memory>

#include "commands.hpp"
#include "kit/bench.hpp"
#include "kit/item.hpp"
#include "kit/timing.hpp"
#include "kvferry/kvferry.hpp"

namespace kvferry::tools {
namespace {

constexpr std::uint64_t max_in_flight = 16384;

struct RoomsOptions {
  BenchOptions bench{};
  Shape shape{};
  std::optional<std::uint64_t> chosen_in_flight;

  // Enough to keep both sides busy, without pools so large that they measure the cache instead.
  [[nodiscard]] std::uint64_t in_flight() const {
    return chosen_in_flight.value_or(std::clamp<std::uint64_t>((64 << 20) / shape.bytes(), 2, 256));
  }
};

// A receiver with its own pool.
class Prefill {
 public:
  Prefill(BenchSide& side, const Message& job, const std::string& name, std::uint64_t slots)
      : side_(side),
        shape_{job.at("rows"), static_cast<std::uint32_t>(job.at("hidden")),
               static_cast<DType>(job.at("dtype"))},
        slots_(slots),
        pool_(side.engine, static_cast<Memory>(job.at("memory")),
              require_memory("the pool", {shape_.rows, shape_.row_bytes(), slots}), name),
        receiver_(side.engine,
                  {.pool = {pool_.region(), shape_.bytes()}, .hidden = shape_.hidden, .dtype = shape_.dtype}),
        item_{.bootstrap = job.text, .rows = shape_.rows} {}

  void stage(RoomId room) {
    item_.room = room;
    receiver_.stage(room, {&item_, 1});
  }

  /// Waits for a change, and returns how many rooms it ended.
  std::uint64_t settle(bool check) {
    side_.await(receiver_);
    const Settled settled = receiver_.settle(receiver_.poll());
    for (const EndedRequest& request : settled.ended) require_landed(request.outcome);
    landed_.clear();
    for (const LandedItem& item : settled.items) {
      landed_.push_back(item.slot.value());
      if (check) check_slot(landed_.back(), item.room);
    }
    receiver_.release(landed_);
    return settled.ended.size();
  }

  void settle_one() {
    while (settle(false) == 0) {
    }
  }

  void stream(RoomId first, std::uint64_t count, bool check) {
    for (std::uint64_t staged = 0, ended = 0; ended < count; ended += settle(check)) {
      for (; staged < std::min(count, ended + slots_); ++staged) stage(first + staged);
    }
  }

  void check_slot(SlotId slot, RoomId room) {
    correct_ &= has_pattern(pool_.bytes().subspan(slot * shape_.bytes(), shape_.bytes()), room);
    ++checked_;
  }

  /// How many rooms were checked, or 0 if one was wrong.
  [[nodiscard]] std::uint64_t correct_rooms() const { return correct_ ? checked_ : 0; }

 private:
  BenchSide& side_;
  Shape shape_;
  std::uint64_t slots_;
  Pool pool_;
  EmbeddingReceiver receiver_;
  EmbeddingItem item_;
  std::vector<SlotId> landed_;
  std::uint64_t checked_ = 0;
  bool correct_ = true;
};

void serve(BenchSide& side, const Message& job) {
  // Single handoffs use a pool of one slot, so that the bare write goes to the very same bytes.
  std::optional<Prefill> prefill(std::in_place, side, job, "slot", 1);
  side.reply();
  for (Message request = side.receive(); request.kind != "done"; request = side.receive()) {
    if (request.kind == "ask") {
      prefill->stage(request.at("room"));
      side.reply();
      prefill->settle_one();
    } else if (request.kind == "fetch") {
      const Clock::time_point start = Clock::now();
      prefill->stage(request.at("room"));
      prefill->settle_one();
      side.reply({{"nanoseconds", std::chrono::nanoseconds(Clock::now() - start).count()}});
    } else if (request.kind == "check") {
      prefill->check_slot(0, request.at("room"));
      side.reply();
    } else if (request.kind == "widen") {
      prefill.emplace(side, job, "slots", request.at("slots"));
      side.reply();
    } else if (request.kind == "stream") {
      side.reply();
      prefill->stream(request.at("first"), request.at("count"), request.at("check") != 0);
    } else {
      request.expect("status");
      side.reply({{"correct_rooms", prefill->correct_rooms()}});
    }
  }
}

class RoomsDriver {
 public:
  RoomsDriver(const RoomsOptions& options, BenchSide& side)
      : side_(side),
        layout_{options.shape},
        in_flight_(options.in_flight()),
        server_(embedded_server(options.bench.run.engine)),
        source_(side.engine, options.bench.memory, layout_.bytes() * in_flight_, "rows"),
        sender_(side.engine, {.bootstrap = server_.url()}) {
    fill_pattern(source_.bytes(), 0);
    side_.call({"rooms",
                {{"rows", options.shape.rows},
                 {"hidden", options.shape.hidden},
                 {"dtype", static_cast<std::uint64_t>(options.shape.dtype)},
                 {"memory", static_cast<std::uint64_t>(options.bench.memory)}},
                server_.url()});
    bare_.add(source_.region(), side_.other().region("slot"), Copy{0, 0, layout_.bytes()});
  }

  BenchResult time_single_handoffs(Progress& progress) {
    Samples first;
    cold_handoff(first);
    Samples bare;
    Samples cold;
    Rounds warm([&](std::uint64_t count, Samples& seconds) {
      for (; count > 0; --count) {
        warm_handoff(seconds);
        bare_write(bare);
        cold_handoff(cold);
      }
    });
    warm.warm_up();
    bare = cold = Samples();
    for (int round = 1; round <= Rounds::total; ++round) {
      progress.show(fmt::format("single handoffs: round {} of {}", round, Rounds::total));
      warm.run_round();
    }

    const auto ways = {&RoomsDriver::warm_handoff, &RoomsDriver::cold_handoff, &RoomsDriver::bare_write};
    for (const auto way : ways) {
      Samples unused;
      const RoomId room = next_room_;
      fill_pattern(buffer(0), room);
      (this->*way)(unused);
      side_.call({"check", {{"room", room}}});
    }
    const double median = warm.samples().median();
    return {{{"rows", "rows", layout_.shape.rows},
             {"hidden", "hidden", std::uint64_t{layout_.shape.hidden}},
             {"dtype", "dtype", std::string(to_string(layout_.shape.dtype))},
             {"bytes", "item size", Bytes{layout_.bytes()}},
             {"handoffs", "warm handoffs timed", warm.samples().count()},
             {"median_seconds", "warm handoff", Seconds{median}},
             {"bytes_per_second", "its rate", rate_of(layout_.bytes(), median)},
             {"write_median_seconds", "bare write", Seconds{bare.median()}},
             {"ratio", "warm handoff / bare write", median / bare.median()},
             {"cold_median_seconds", "cold handoff", Seconds{cold.median()}},
             {"first_seconds", "first handoff, with HTTP", Seconds{first.median()}}},
            correct_rooms() == ways.size()};
  }

  BenchResult time_streams(Progress& progress) {
    side_.call({"widen", {{"slots", in_flight_}}});
    const std::uint64_t least = 2 * in_flight_;
    Rounds rates([&](std::uint64_t count, Samples& into) { into.add(stream(count, false)); }, least);
    rates.warm_up();
    for (int round = 1; round <= Rounds::total; ++round) {
      progress.show(fmt::format("{} rooms in flight: round {} of {}", in_flight_, round, Rounds::total));
      rates.run_round();
    }
    stream(least, true);
    return {{{"in_flight", "rooms in flight", in_flight_},
             {"rooms_per_second", "rooms a second", rates.samples().median()}},
            correct_rooms() == least};
  }

 private:
  [[nodiscard]] std::span<std::byte> buffer(std::uint64_t index) const {
    return source_.bytes().subspan(index * layout_.bytes(), layout_.bytes());
  }

  RoomId begin() {
    if (!sender_.begin(next_room_)) throw Error(Status::duplicate, "a room is already taken");
    return next_room_++;
  }

  void send(RoomId room, std::uint64_t index) {
    sender_.send(layout_.chunk(room, source_.region(), index * layout_.bytes()));
  }

  std::vector<Concluded> conclude() {
    side_.await(sender_);
    std::vector<Concluded> rooms = sender_.concluded();
    for (const Concluded& room : rooms) require_landed(room.outcome);
    return rooms;
  }

  std::uint64_t correct_rooms() { return side_.call({"status"}).at("correct_rooms"); }

  // The receiver has asked before the rows are ready.
  void warm_handoff(Samples& seconds) {
    const RoomId room = begin();
    side_.call({"ask", {{"room", room}}});
    seconds.time([&] {
      send(room, 0);
      conclude();
    });
  }

  // The rows are ready first, and the receiver times its ask and their landing.
  void cold_handoff(Samples& seconds) {
    const RoomId room = begin();
    send(room, 0);
    seconds.add(
        seconds_in(std::chrono::nanoseconds(side_.call({"fetch", {{"room", room}}}).at("nanoseconds"))));
    conclude();
  }

  void bare_write(Samples& seconds) {
    side_.call({"status"});  // So that the other side is as awake as it is for a warm handoff.
    const TransferOptions limit{.timeout = side_.deadline.remaining()};
    seconds.time([&] { require_landed(side_.other().write(bare_, limit)); });
  }

  // Returns rooms a second.
  double stream(std::uint64_t count, bool check) {
    const RoomId last = next_room_ + count - 1;
    side_.call({"stream", {{"first", next_room_}, {"count", count}, {"check", check}}});
    std::vector<bool> busy(in_flight_);
    const Clock::time_point start = Clock::now();
    for (std::uint64_t ended = 0; ended < count;) {
      while (next_room_ <= last && !busy[next_room_ % in_flight_]) {
        const std::uint64_t index = next_room_ % in_flight_;
        busy[index] = true;
        if (check) fill_pattern(buffer(index), next_room_);
        send(begin(), index);
      }
      for (const Concluded& room : conclude()) {
        busy[room.room % in_flight_] = false;
        ++ended;
      }
    }
    return static_cast<double>(count) / seconds_since(start);
  }

  BenchSide& side_;
  ItemLayout layout_;
  std::uint64_t in_flight_;
  BootstrapServer server_;
  Pool source_;
  EmbeddingSender sender_;
  Batch bare_;
  RoomId next_room_ = 1;
};

void run(const RoomsOptions& options, const Given& given) {
  require_memory("the pools", {options.shape.bytes(), options.in_flight(), options.bench.sides_here()});
  const auto drive = [&](BenchSide& side) {
    Progress progress;
    progress.show("warming up");
    RoomsDriver driver(options, side);
    const BenchResult single = driver.time_single_handoffs(progress);
    const BenchResult many = driver.time_streams(progress);
    return BenchResult{joined(single.fields, many.fields), single.verified && many.verified};
  };
  run_bench({"rooms", drive, serve}, options.bench, given);
}

}  // namespace

Command bench_rooms_command() {
  const auto options = std::make_shared<RoomsOptions>();
  Flags own = shape_flags(options->shape, Shape{2304, 4096, DType::bfloat16});
  own.push_back({"--in-flight", "N", "Rooms open at once (default: 64 MiB of them, from 2 to 256)",
                 into(options->chosen_in_flight, between<std::uint64_t>(1, max_in_flight))});
  return {
      .name = "rooms",
      .summary = "Time whole handoffs of embedding rows",
      .details =
          "It times single handoffs beside a bare write of the same bytes, then counts rooms a second\n"
          "with many in flight, and checks the bytes. The default item has 18 MiB.\n\n"
          "One machine:  kvferry bench rooms --transport shm --rows 1\n"
          "Two hosts:    kvferry bench rooms --serve --listen 0.0.0.0:9000\n"
          "              kvferry bench rooms --peer HOST:9000 --listen 0.0.0.0",
      .flags = joined(own, bench_flags(options->bench)),
      .run = [options](const Given& given) { run(*options, given); },
  };
}

}  // namespace kvferry::tools
