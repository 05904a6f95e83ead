#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "transport/cuda/staged.hpp"
#include "transport/cuda/stragglers.hpp"
#include "transport/frames.hpp"
#include "transport/pipe.hpp"

namespace kvferry {

/// Takes frames off a pipe, and places the peer's writes. One thread at a time.
class FrameReader {
 public:
  FrameReader(Pipe& pipe, StreamHost& host, Registry& registry, LinkId link, cuda::Stragglers& stragglers)
      : pipe_(pipe), host_(host), registry_(registry), link_(link), stragglers_(stragglers) {}

  /// Reads a slice. True if anything moved. Throws Error.
  bool pump();
  /// It stopped to give others a turn or for the GPU, not for want of input.
  [[nodiscard]] bool has_more() const { return has_more_; }
  void trim_buffers();
  /// Gives up the write under way, if any, without a word to its writer.
  void abandon();

 private:
  struct Incoming {
    Begin begin;
    std::unique_ptr<Access> granted;
    std::vector<std::unique_ptr<Access>> settling;  // Of earlier parts, whose kernels may still run.
    std::shared_ptr<Transfer> read;
    bool refused = false;
    Access* access = nullptr;  // Of one of those two, for the current part.
    Cursor cursor;
    std::uint64_t undescribed = 0;
    std::uint64_t unframed = 0;  // Of the current part.
    std::unique_ptr<Pull> pull;
    std::unique_ptr<cuda::Scatterer> scatterer;
    bool on_device = false;  // Any part so far.
    bool ended = false;      // But for its kernels.
  };

  std::size_t step();
  std::size_t read_header();
  std::size_t read_body();
  std::size_t read_data();
  std::size_t read_staged(std::size_t limit);
  std::size_t pull();
  bool wait_for_kernels();
  void check_hang_up();
  void start_part(Access& access, wire::Reader& body);
  void on_frame();
  void on_begin();
  void on_part();
  void on_end();
  void finish();
  /// Refuses the transfer if `check` throws Error.
  void unless_refused(auto check);
  void conclude(Outcome outcome);
  static void report(StreamHost& host, Incoming& incoming, Outcome outcome);
  /// Takes the accesses and buffers from the current write, and gives them to `then` once its kernels have
  /// ended.
  void after_kernels(auto then);

  Pipe& pipe_;
  StreamHost& host_;
  Registry& registry_;
  const LinkId link_;
  cuda::Stragglers& stragglers_;

  FrameHeader header_;
  std::size_t header_read_ = 0;
  std::size_t frame_read_ = 0;
  wire::Bytes body_;
  Pieces destination_;
  Pieces source_;
  std::optional<Incoming> incoming_;
  bool has_more_ = false;
  bool awaits_gpu_ = false;
};

}  // namespace kvferry
