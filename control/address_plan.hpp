// Turns pieces that are given by virtual address into a batch.
#pragma once

#include <cstdint>
#include <map>

#include "kvferry/address_engine.hpp"
#include "kvferry/batch.hpp"

namespace kvferry::control {

struct AddressRange {
  std::uint64_t address = 0;
  std::uint64_t size = 0;
  RegionId region = 0;

  [[nodiscard]] bool holds(std::uint64_t start, std::uint64_t length) const {
    return start - address < size && length <= size - (start - address);
  }
};

/// One engine's registered ranges.
class AddressRanges {
 public:
  void add(const AddressRange& range) { by_address_[range.address] = range; }
  void remove(std::uint64_t address) { by_address_.erase(address); }

  /// The one that holds all of these bytes, or null.
  [[nodiscard]] const AddressRange* find(std::uint64_t start, std::uint64_t length) const;
  /// One that holds any of them, or null.
  [[nodiscard]] const AddressRange* find_overlap(std::uint64_t start, std::uint64_t length) const;

 private:
  std::map<std::uint64_t, AddressRange> by_address_;
};

/// The bytes that the pieces hold, as far as 64 bits count. Throws Error if they are malformed.
std::uint64_t checked_bytes(const AddressLists& pieces);
std::uint64_t checked_bytes(const AddressPages& pieces);

struct AddressSides {
  const AddressRanges& local;
  const AddressRanges& remote;
};

/// The pieces have passed checked_bytes(). Throws Error, with `out_of_bounds` only for a piece that the
/// remote ranges lack.
Batch plan_addresses(const AddressSides& sides, const AddressLists& pieces);
Batch plan_addresses(const AddressSides& sides, const AddressPages& pieces);

}  // namespace kvferry::control
