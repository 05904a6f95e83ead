// A subcommand as plain data, which main.cpp hands to CLI11.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "kit/values.hpp"

namespace kvferry::tools {

struct Flag {
  std::string name;   ///< "--rows", or "FILE" for a positional argument.
  std::string value;  ///< What the help calls the value. A switch has none.
  std::string help;
  std::function<void(const std::string&)> take;
  std::string preset{};  ///< Taken if the flag is not given, unless empty.
  bool required = false;
  std::string group = "Options";
  bool repeats = false;  ///< Each value is taken, and Given has the last.
};

using Flags = std::vector<Flag>;
/// The flags that were typed, by name.
using Given = std::map<std::string, std::string>;
using Arguments = std::vector<std::string>;

struct Command {
  std::string name;
  std::string summary;  ///< Empty hides the command from the help.
  std::string details{};
  Flags flags{};
  /// Throws Error on failure. It owns whatever the flags fill in. A command with subcommands has none.
  std::function<void(const Given&)> run{};
  std::vector<Command> subcommands{};
};

template <class List>
List joined(List first, const List& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

inline Flag required(Flag flag) {
  flag.required = true;
  return flag;
}

inline auto into(bool& target) {
  return [&target](const std::string&) { target = true; };
}

inline auto into(std::string& target) {
  return [&target](const std::string& text) { target = text; };
}

template <class Target, class Parse>
auto into(Target& target, Parse parse) {
  return [&target, parse](const std::string& text) { target = parse(text); };
}

/// A parser of the numbers from `least` to `most`.
template <class Number>
auto between(Number least, Number most) {
  return [=](const std::string& text) { return static_cast<Number>(parse_number(text, least, most)); };
}

/// The arguments that repeat, for a child process, those of `flags` that were typed.
inline Arguments repeated(const Flags& flags, const Given& given) {
  Arguments arguments;
  for (const Flag& flag : flags) {
    if (!given.contains(flag.name)) continue;
    arguments.push_back(flag.name);
    if (!flag.value.empty()) arguments.push_back(given.at(flag.name));
  }
  return arguments;
}

}  // namespace kvferry::tools
