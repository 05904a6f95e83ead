// Reading a writer's memory in place, instead of through a pipe.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "support/descriptor.hpp"
#include "transport/copy.hpp"
#include "transport/registry.hpp"
#include "transport/transfer.hpp"

namespace kvferry {

/// The target's copy of lent memory.
class Pull {
 public:
  Pull() = default;
  Pull(const Pull&) = delete;
  Pull& operator=(const Pull&) = delete;
  virtual ~Pull() = default;

  /// Copies a slice, with the destination entered. True once everything is copied. Throws Error if the
  /// writer has taken its source back.
  virtual bool advance() = 0;
};

class Loans {
 public:
  /// Names the shared word that decides whether a loan was read in time.
  using Claim = std::uint32_t;

  Loans() = default;
  Loans(const Loans&) = delete;
  Loans& operator=(const Loans&) = delete;
  virtual ~Loans() = default;

  /// With `source` entered. Nothing if it has to go through the pipe after all.
  virtual std::optional<Claim> lend(Access& source, TransferId transfer) = 0;
  /// Only the shared word, for memory that the peer has mapped by other means. Nothing if all are in use.
  virtual std::optional<Claim> claim(Access& source, TransferId transfer) = 0;
  /// `source` and `destination` must outlive the result. Throws Error.
  virtual std::unique_ptr<Pull> borrow(Claim claim, TransferId transfer, const Pieces& source,
                                       Access& destination, Stores stores) = 0;

  /// After the last byte was read. Throws Error unless the writer still held its source.
  virtual void confirm(Claim claim, TransferId transfer) = 0;

  /// One of our regions is gone. True if the peer has it mapped, and so needs telling.
  virtual bool forget_ours(RegionId region) = 0;
  virtual void forget_theirs(RegionId region) = 0;

  /// Hands the peer a descriptor, ahead of any frame that is written later. False if that failed.
  virtual bool pass(const Descriptor& descriptor) = 0;
  /// The oldest that the peer passed, if there is one.
  virtual Descriptor take_passed() = 0;
};

}  // namespace kvferry
