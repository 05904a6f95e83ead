// The flags that several subcommands share.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "kit/command.hpp"
#include "kit/deadline.hpp"
#include "kvferry/config.hpp"
#include "kvferry/dtype.hpp"
#include "kvferry/room.hpp"

namespace kvferry::tools {

constexpr std::uint64_t max_rows = std::uint64_t{1} << 32;
constexpr std::uint32_t max_hidden = std::uint32_t{1} << 24;

/// For every subcommand that makes an engine.
struct RunOptions {
  EngineConfig engine{};
  std::chrono::milliseconds timeout{};
  bool json = false;
};

Flags run_flags(RunOptions& options, const std::string& default_timeout);
/// The engine's settings, with deadlines that end when the command must.
EngineConfig engine_config(const RunOptions& options, const Deadline& deadline);
/// The flags for a child's engine: the same settings and deadline, on a port of its own.
Arguments child_arguments(const RunOptions& options, const Given& given, const Deadline& deadline);

/// Where `send` and `receive` meet.
struct RoomOptions {
  std::string bootstrap;
  RoomId room = 0;
  std::string model;
};

Flags room_flags(RoomOptions& options);

/// Of one item's embedding.
struct Shape {
  std::uint64_t rows = 0;
  std::uint32_t hidden = 0;
  DType dtype = DType::bfloat16;

  [[nodiscard]] std::uint64_t row_bytes() const { return hidden * size_of(dtype); }
  [[nodiscard]] std::uint64_t bytes() const { return rows * row_bytes(); }
};

/// --rows, --hidden and --dtype, which are required unless there are defaults.
Flags shape_flags(Shape& shape, const std::optional<Shape>& defaults);

}  // namespace kvferry::tools
