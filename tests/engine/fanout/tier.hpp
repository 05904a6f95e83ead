// A rank's memory and caches, of any kind, with indexing of their own.
#pragma once

#include "common/bytes.hpp"
#include "engine/fanout/node.hpp"

namespace kvferry::test {

/// `usual` is on the rank's GPU. A rank without one has only pageable memory.
enum class Memory : std::uint8_t { usual, pageable, pinned };

/// Registered, and full of guard bytes.
class Store {
 public:
  Store(Rank& rank, std::size_t size, Memory memory = Memory::usual);

  void fill(std::uint64_t seed);
  [[nodiscard]] Bytes read() const;

 private:
  Bytes pageable_;
  GpuMemory other_;

 public:
  Region region;
};

using Blocks = std::vector<std::uint32_t>;

/// `count` different blocks of a pool of twice as many, which differ with the seed.
Blocks scattered(std::uint32_t count, unsigned seed);

struct Shape {
  std::uint32_t layers = 4;
  std::uint32_t blocks = 8;
  std::uint32_t block_bytes = 1024;  ///< Of K or of V, in one layer.
  KvOrder order = KvOrder::token_major;
  bool latent = false;  ///< One head and no V, as with MLA.

  static constexpr std::uint32_t block_tokens = 4;

  [[nodiscard]] std::uint32_t heads() const { return latent ? 1 : 2; }
  [[nodiscard]] std::uint32_t halves() const { return latent ? 1 : 2; }
  [[nodiscard]] std::size_t bytes() const { return std::size_t{layers} * halves() * blocks * block_bytes; }
  [[nodiscard]] KvLayout layout(LocalRegion region, std::uint32_t tp_size = 1,
                                std::uint32_t tp_rank = 0) const;
};

/// Some blocks of a cache that is filled with the pattern `seed`.
struct Origin {
  Shape shape;
  std::uint64_t seed = 0;
  Blocks blocks{};
  std::optional<LayerRange> layers{};
};

class Tier : public Store {
 public:
  /// Registers it with the rank's group.
  Tier(Rank& rank, const std::string& name, const Shape& of, Memory memory = Memory::usual);

  /// Whether `blocks` hold the origin's, and every other byte is a guard.
  [[nodiscard]] bool holds_only(const Blocks& blocks, const Origin& origin) const;

  const Shape shape;
  const KvLayout layout;
};

/// A broadcast between the ranks' caches of the name "kv", which the root has filled with the pattern 1.
struct Trial {
  Shape shape{};
  std::uint32_t root = 0;
  std::optional<LayerRange> layers{};
  Memory memory = Memory::usual;

  [[nodiscard]] Broadcast broadcast(const Rank& rank) const;
  [[nodiscard]] bool landed_in(const Tier& tier, const Rank& rank) const;
  /// Does all of it, and checks every byte.
  void run(Rank& rank, Here here = Here::current()) const;
};

}  // namespace kvferry::test
