// Reading a writer's memory in place, instead of through a pipe.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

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
  /// `source` and `destination` must outlive the result. Throws Error.
  virtual std::unique_ptr<Pull> borrow(Claim claim, TransferId transfer, const Pieces& source,
                                       Access& destination, Stores stores) = 0;

  /// After the last byte was read. Throws Error unless the writer still held its source.
  virtual void confirm(Claim claim, TransferId transfer) = 0;

  /// One of our regions is gone. True if the peer has it mapped, and so needs telling.
  virtual bool forget_ours(RegionId region) = 0;
  virtual void forget_theirs(RegionId region) = 0;
};

}  // namespace kvferry
