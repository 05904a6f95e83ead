// A prefill worker with one TP rank. It receives one request's bfloat16 embeddings and, where a real worker
// would run its model, writes their bytes to standard output.
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>

#include <boost/crc.hpp>
#include <boost/lexical_cast.hpp>
#include <chrono>
#include <iostream>
#include <kvferry/kvferry.hpp>
#include <span>
#include <vector>

namespace {

constexpr kvferry::DType dtype = kvferry::DType::bfloat16;
constexpr std::size_t slot_count = 2;

void use_rows(const kvferry::LandedItem& item, std::span<const std::byte> rows) {
  boost::crc_32_type checksum;
  checksum.process_bytes(rows.data(), rows.size());
  spdlog::info("room {}: {} rows by {}, CRC-32 {:08x}", item.room, item.row_count, to_string(item.transport),
               checksum.checksum());
  std::cout.write(reinterpret_cast<const char*>(rows.data()), std::ssize(rows));
}

kvferry::Outcome serve(std::span<const kvferry::EmbeddingItem> items, std::uint32_t hidden) {
  const std::size_t row_bytes = hidden * size_of(dtype);
  const std::size_t slot_bytes = items.front().rows * row_bytes;

  kvferry::Engine engine;
  const kvferry::Region pool = engine.allocate(slot_count * slot_bytes);
  kvferry::EmbeddingReceiver receiver(
      engine, {.pool = {.region = pool, .slot_bytes = slot_bytes}, .hidden = hidden, .dtype = dtype});

  receiver.stage(/*request=*/1, items);
  while (true) {
    // With more ranks, reduce the poll's codes and counts by MIN over all of them before settling.
    const kvferry::Settled settled = receiver.settle(receiver.poll());
    for (const kvferry::LandedItem& item : settled.items) {
      if (!item.slot) continue;
      use_rows(item, pool.bytes().subspan(*item.slot * slot_bytes, item.row_count * row_bytes));
      receiver.release({&*item.slot, 1});
    }
    if (!settled.ended.empty()) return settled.ended.front().outcome;
    receiver.wait(std::chrono::seconds(1));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  spdlog::set_default_logger(spdlog::stderr_color_mt("worker"));
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.size() < 4) {
    std::cerr << "usage: prefill_worker URL ROWS HIDDEN ROOM... >FILE\n";
    return 2;
  }

  std::vector<kvferry::EmbeddingItem> items;
  for (const std::string& room : std::span(arguments).subspan(3)) {
    items.push_back({.index = static_cast<std::uint32_t>(items.size()),
                     .bootstrap = arguments[0],
                     .room = boost::lexical_cast<kvferry::RoomId>(room),
                     .rows = boost::lexical_cast<std::uint32_t>(arguments[1])});
  }
  const kvferry::Outcome outcome = serve(items, boost::lexical_cast<std::uint32_t>(arguments[2]));
  if (!outcome.landed()) spdlog::error("{}", to_string(outcome));
  return outcome.landed() && std::cout.flush() ? 0 : 1;
} catch (const boost::bad_lexical_cast&) {
  std::cerr << "ROWS, HIDDEN and ROOM must be whole numbers\n";
  return 2;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 2;
}
