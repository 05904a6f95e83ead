// Where the ranks of one communicator meet, in whichever processes they are: a memory file.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace kvferry::doubles::nccl {

inline constexpr int max_ranks = 16;
inline constexpr std::size_t chunk_bytes = 1 << 20;

[[noreturn]] void misuse(std::string_view what);

/// The content of a unique id. Its maker's process must live until every rank has joined.
struct Invitation {
  pid_t process = 0;
  int file = -1;

  static Invitation make();
};

/// One chunk of one broadcast. All ranks must come with the same.
struct Step {
  std::size_t group_size = 0;
  std::size_t total_bytes = 0;
  std::size_t bytes = 0;
  int root = 0;

  friend bool operator==(const Step&, const Step&) = default;
};

class Clique {
 public:
  /// `place` names the host and the GPU.
  Clique(const Invitation& invitation, int size, int rank, std::size_t place);
  Clique(const Clique&) = delete;
  Clique& operator=(const Clique&) = delete;
  ~Clique();

  [[nodiscard]] bool complete() const;
  [[nodiscard]] bool shares_a_gpu() const;

  /// Gives the root's chunk to every rank. It waits for ever for a rank that has died. If any rank has
  /// aborted, it returns as if it had worked.
  void exchange(const Step& step, std::span<std::byte> chunk);
  void abort();
  /// Waits until every rank has called this or has aborted.
  void close();

 private:
  enum class State : std::uint8_t { absent, joined, closed, aborted };

  struct Seat {
    std::atomic<State> state;
    std::atomic<std::uint64_t> barriers;
    int size;
    std::size_t place;
    Step step;
  };

  struct Hall {
    std::array<Seat, max_ranks> seats;
    std::array<std::byte, chunk_bytes> mailbox;
  };

  friend struct Invitation;
  /// False after an abort.
  bool barrier();

  Hall* hall_;
  std::span<Seat> seats_;
  int rank_;
};

}  // namespace kvferry::doubles::nccl
