#pragma once

#include <memory>
#include <optional>

#include "transport/frames.hpp"
#include "transport/pipe.hpp"

namespace kvferry {

/// Takes frames off a pipe, and places the peer's writes. One thread at a time.
class FrameReader {
 public:
  FrameReader(Pipe& pipe, StreamHost& host, Registry& registry, LinkId link)
      : pipe_(pipe), host_(host), registry_(registry), link_(link) {}

  /// Reads a slice. True if anything moved. Throws Error.
  bool pump();
  /// It stopped to give others a turn, not for want of input.
  [[nodiscard]] bool has_more() const { return has_more_; }
  void trim_buffers();

 private:
  struct Incoming {
    Begin begin;
    std::optional<Access> granted;
    std::shared_ptr<Transfer> read;
    bool refused = false;
    Access* access = nullptr;  // Of one of those two, for the current part.
    Cursor cursor;
    std::uint64_t undescribed = 0;
    std::uint64_t unframed = 0;  // Of the current part.
    std::unique_ptr<Pull> pull;
  };

  std::size_t step();
  std::size_t read_header();
  std::size_t read_body();
  std::size_t read_data();
  std::size_t pull();
  void on_frame();
  void on_begin();
  void on_part();
  void on_end();
  /// Refuses the transfer if `check` throws Error.
  void unless_refused(auto check);
  void conclude(Outcome outcome);

  Pipe& pipe_;
  StreamHost& host_;
  Registry& registry_;
  const LinkId link_;

  FrameHeader header_;
  std::size_t header_read_ = 0;
  std::size_t frame_read_ = 0;
  wire::Bytes body_;
  Pieces destination_;
  Pieces source_;
  std::optional<Incoming> incoming_;
  bool has_more_ = false;
};

}  // namespace kvferry
