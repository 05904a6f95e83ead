#include <CLI/CLI.hpp>
#include <csignal>
#include <iostream>

#include "commands.hpp"
#include "kit/report.hpp"
#include "kvferry/engine.hpp"

namespace kvferry::tools {
namespace {

constexpr int exit_failed = 1;
constexpr int exit_bad_input = 2;

Command all_commands() {
  return {
      .name = "kvferry",
      .summary = "Moves tensors between the nodes of a disaggregated LLM service.",
      .details =
          "To see it work: kvferry demo embeddings, and kvferry demo kv\n"
          "Exit status: 0 on success, 1 for a failed transfer, 2 for bad usage or input.",
      .subcommands = {bootstrap_command(),
                      token_command(),
                      send_command(),
                      receive_command(),
                      {.name = "demo",
                       .summary = "Run a whole handoff on this machine, and check every byte",
                       .subcommands = joined(demo_embeddings_commands(), demo_kv_commands())},
                      {.name = "bench",
                       .summary = "Measure speed between two processes or two hosts, or on a GPU",
                       .subcommands = {bench_write_command(), bench_rooms_command(), bench_kv_command(),
                                       bench_fanout_command(), bench_gpu_command()}}},
  };
}

void declare(CLI::App& app, const Command& command) {
  app.footer(command.details);
  app.require_subcommand(0, 1);
  for (const Flag& flag : command.flags) {
    CLI::Option* option = flag.value.empty() ? app.add_flag(flag.name)->disable_flag_override()
                                             : app.add_option(flag.name)->type_name(flag.value);
    option->description(flag.preset.empty() ? flag.help : flag.help + " (default: " + flag.preset + ")");
    option->required(flag.required)->group(flag.group);
    if (flag.repeats) option->take_all();
  }
  for (const Command& subcommand : command.subcommands) {
    CLI::App* inner = app.add_subcommand(subcommand.name, subcommand.summary);
    inner->group(subcommand.summary.empty() ? "" : "Subcommands");
    declare(*inner, subcommand);
  }
}

Given take_flags(const CLI::App& app, const Flags& flags) {
  Given given;
  for (const Flag& flag : flags) {
    const CLI::results_t& typed = app.get_option(flag.name)->results();
    try {
      for (const std::string& text : typed) flag.take(given[flag.name] = text);
      if (typed.empty() && !flag.preset.empty()) flag.take(flag.preset);
    } catch (const Error& error) {
      throw bad_input("{}: {}", flag.name, error.what());
    }
  }
  return given;
}

void dispatch(const CLI::App& app, const Command& command) {
  for (const Command& subcommand : command.subcommands) {
    const CLI::App& inner = *app.get_subcommand(subcommand.name);
    if (inner.parsed()) return dispatch(inner, subcommand);
  }
  if (!command.run) {
    std::cerr << app.help(app.get_parent() != nullptr ? app.get_parent()->get_name() : "");
    throw bad_input("a subcommand is needed");
  }
  command.run(take_flags(app, command.flags));
}

void run(int argc, char** argv) {
  const Command root = all_commands();
  CLI::App app(root.summary, root.name);
  app.get_formatter()->column_width(30);
  app.set_version_flag("--version", "kvferry " + std::string(version()));
  declare(app, root);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help_or_version) {
    app.exit(help_or_version);
    return;
  } catch (const CLI::ParseError& error) {
    // A misspelt flag is the cause of the missing one that CLI11 reports first.
    const Arguments unknown = app.remaining(true);
    throw bad_input("{}; see --help",
                    unknown.empty() ? error.what() : "'" + unknown[0] + "' is not expected");
  }
  dispatch(app, root);
}

}  // namespace
}  // namespace kvferry::tools

int main(int argc, char** argv) {
  using namespace kvferry;
  std::signal(SIGXFSZ, SIG_IGN);  // So that a write past the file size limit fails, and is cleaned up.
  try {
    tools::run(argc, argv);
    return 0;
  } catch (const Error& error) {
    const bool bad_input = error.status() == Status::invalid_argument;
    tools::complain(bad_input ? error.what() : to_string(error.outcome()));
    return bad_input ? tools::exit_bad_input : tools::exit_failed;
  } catch (const std::exception& error) {
    tools::complain(error.what());
    return tools::exit_failed;
  }
}
