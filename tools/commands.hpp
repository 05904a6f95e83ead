// The subcommands, each from the file of its name.
#pragma once

#include "kit/command.hpp"

namespace kvferry::tools {

Command bootstrap_command();
Command token_command();
Command send_command();
Command receive_command();
/// These two come with the hidden ones that their ranks run.
std::vector<Command> demo_embeddings_commands();
std::vector<Command> demo_kv_commands();
Command bench_write_command();
Command bench_rooms_command();
Command bench_kv_command();
Command bench_fanout_command();
Command bench_gpu_command();

}  // namespace kvferry::tools
