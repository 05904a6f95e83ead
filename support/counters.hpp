#pragma once

#include <atomic>
#include <cstdint>

namespace kvferry {

class Counter {
 public:
  void add(std::uint64_t amount = 1) { value_.fetch_add(amount, std::memory_order_relaxed); }
  [[nodiscard]] std::uint64_t value() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<std::uint64_t> value_ = 0;
};

/// The live form of EngineStats.
struct Counters {
  Counter bytes_written;
  Counter bytes_read;
  Counter refused_connections;
  Counter refused_transfers;
  Counter fences;
  Counter work_requests;
  Counter doorbells;
  Counter completions;
  Counter gpu_to_gpu_bytes;
};

}  // namespace kvferry
