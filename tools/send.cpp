#include <memory>

#include "commands.hpp"
#include "kit/item.hpp"
#include "kit/memory.hpp"
#include "kit/message.hpp"
#include "kit/options.hpp"
#include "kit/report.hpp"
#include "kit/system.hpp"
#include "kvferry/kvferry.hpp"

namespace kvferry::tools {
namespace {

struct SendOptions {
  RunOptions run{};
  RoomOptions meeting{};
  std::string file;
};

Concluded await_end(EmbeddingSender& sender, RoomId room, const Interrupts& interrupts,
                    const Deadline& deadline) {
  const std::string doing = fmt::format("sending room {}", room);
  std::vector<Concluded> ended;
  while ((ended = sender.concluded()).empty()) {
    const std::optional<Error> stop = interrupts.await(sender.descriptor(), deadline.with_grace(), doing);
    if (!stop) continue;
    sender.fail(room, stop->what());
    sender.wait(std::chrono::seconds(1));
    // The rows may have landed at the last moment, and then the receiver has kept them.
    ended = sender.concluded();
    if (ended.empty() || !ended.front().outcome.landed()) return {room, stop->outcome()};
    break;
  }
  return ended.front();
}

void run(const SendOptions& options) {
  const Deadline deadline(options.run.timeout);
  const RoomOptions& meeting = options.meeting;
  const ItemFile file(options.file);
  const ItemLayout& layout = file.layout();
  const Mapping rows(require_memory(options.file, {layout.bytes()}));
  file.read(0, rows.bytes());

  const Interrupts interrupts;
  Engine engine(engine_config(options.run, deadline));
  const Region source = engine.register_memory(rows.bytes().data(), rows.bytes().size());
  // Each process is a node of its own, so that any number can share a server.
  EmbeddingSender sender(engine, {.bootstrap = meeting.bootstrap,
                                  .node = fmt::format("send-{:016x}", random_id()),
                                  .model = meeting.model});
  if (hidden_from(engine.address(), meeting.bootstrap)) {
    complain(
        fmt::format("warning: receivers on other hosts cannot connect to {}; add --listen 0.0.0.0, or "
                    "this host's own address",
                    engine.address()));
  }
  if (!sender.begin(meeting.room)) throw Error(Status::duplicate, "the room is already taken");
  sender.send(layout.chunk(meeting.room, source, 0));
  const Concluded end = await_end(sender, meeting.room, interrupts, deadline);
  require_landed(end.outcome);

  print({{{"room", "room", meeting.room},
          {"rows", "rows", layout.shape.rows},
          {"hidden", "hidden", std::uint64_t{layout.shape.hidden}},
          {"dtype", "dtype", std::string(to_string(layout.shape.dtype))},
          {"deepstack_levels", "deepstack levels", std::uint64_t{layout.levels}},
          {"bytes", "sent", Bytes{layout.bytes()}},
          {"transport", "transport", std::string(to_string(end.transport))}}},
        options.run.json);
}

}  // namespace

Command send_command() {
  const auto options = std::make_shared<SendOptions>();
  Flags flags = room_flags(options->meeting);
  flags.push_back(required({"FILE", "PATH", "A safetensors file", into(options->file)}));
  return {
      .name = "send",
      .summary = "Send a file's embedding rows to the ranks that receive a room",
      .details =
          "It sends the tensor 'embeddings' [rows, hidden] and, if the file has one, 'deepstack'\n"
          "[rows, hidden x levels]. It succeeds once every rank has its rows. For receivers on other\n"
          "hosts, add --listen 0.0.0.0 and give all sides the same KVFERRY_SECRET.\n\n"
          "Example: kvferry send --bootstrap http://127.0.0.1:8998 --room 1 image.safetensors",
      .flags = joined(flags, run_flags(options->run, "120")),
      .run = [options](const Given&) { run(*options); },
  };
}

}  // namespace kvferry::tools
