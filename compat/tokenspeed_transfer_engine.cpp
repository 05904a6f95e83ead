#include "tokenspeed_transfer_engine.h"

#include <limits>
#include <memory>
#include <new>

#include "kvferry/address_engine.hpp"

struct ts_mooncake_engine : kvferry::AddressEngine {};

namespace {

using kvferry::AddressEngine;
using kvferry::AddressPages;
using Way = AddressEngine::Way;

constexpr std::chrono::seconds default_timeout{60};
// No array of this many values fits in memory.
constexpr std::size_t too_many = std::numeric_limits<std::ptrdiff_t>::max() / 64;

int code_of(const kvferry::Outcome& outcome) { return outcome.landed() ? 0 : -1; }

bool are_given(const char* call, const auto*... pointers) {
  return ((pointers != nullptr) && ...) || AddressEngine::refuse(call, "an argument is NULL").landed();
}

bool is_count(const char* call, std::size_t count) {
  return count < too_many || AddressEngine::refuse(call, "a count is larger than memory").landed();
}

int move_spans(const char* call, ts_mooncake_engine* engine, Way way, const char* target,
               const uint64_t* local, const uint64_t* remote, const uint64_t* lengths, size_t count) {
  if (count == 0) return are_given(call, engine) ? 0 : -1;
  if (!are_given(call, engine, target, local, remote, lengths) || !is_count(call, count)) return -1;
  return code_of(engine->transfer(way, target,
                                  kvferry::AddressLists{{local, count}, {remote, count}, {lengths, count}}));
}

int move_pages(const char* call, ts_mooncake_engine* engine, Way way, const char* target,
               const int64_t* sources, const int64_t* destinations, size_t pages, const int64_t* fields,
               size_t field_count) {
  if (pages == 0 || field_count == 0) return are_given(call, engine) ? 0 : -1;
  if (!are_given(call, engine, target, sources, destinations, fields) || !is_count(call, pages | field_count))
    return -1;
  const AddressPages pieces{{sources, pages},
                            {destinations, pages},
                            {fields, field_count * AddressPages::values_per_field},
                            way == Way::read};
  return code_of(engine->transfer(way, target, pieces));
}

}  // namespace

int ts_mooncake_abi_version() { return 1; }

ts_mooncake_engine* ts_mooncake_create(const char* host, const char* metadata, const char* /*protocol*/,
                                       const char* device_name) {
  if (!are_given(__func__, host, metadata)) return nullptr;
  std::unique_ptr<ts_mooncake_engine> engine(new (std::nothrow) ts_mooncake_engine);
  const kvferry::AddressEngineConfig config{host, metadata, device_name != nullptr ? device_name : "",
                                            default_timeout};
  return engine && engine->open(config).landed() ? engine.release() : nullptr;
}

void ts_mooncake_destroy(ts_mooncake_engine* engine) { delete engine; }

int ts_mooncake_rpc_port(ts_mooncake_engine* engine) {
  return are_given(__func__, engine) ? engine->port() : -1;
}

int ts_mooncake_register(ts_mooncake_engine* engine, void* address, size_t length) {
  const auto start = reinterpret_cast<uint64_t>(address);
  return are_given(__func__, engine) ? code_of(engine->register_ranges({&start, 1}, {&length, 1})) : -1;
}

int ts_mooncake_unregister(ts_mooncake_engine* engine, void* address) {
  const auto start = reinterpret_cast<uint64_t>(address);
  return are_given(__func__, engine) ? code_of(engine->unregister_ranges({&start, 1})) : -1;
}

int ts_mooncake_write(ts_mooncake_engine* engine, const char* target, const uint64_t* sources,
                      const uint64_t* destinations, const uint64_t* lengths, size_t count) {
  return move_spans(__func__, engine, Way::write, target, sources, destinations, lengths, count);
}

int ts_mooncake_read(ts_mooncake_engine* engine, const char* target, const uint64_t* sources,
                     const uint64_t* destinations, const uint64_t* lengths, size_t count) {
  return move_spans(__func__, engine, Way::read, target, destinations, sources, lengths, count);
}

int ts_mooncake_write_pages(ts_mooncake_engine* engine, const char* target, const int64_t* source_pages,
                            const int64_t* destination_pages, size_t pages, const int64_t* fields,
                            size_t num_fields, size_t /*max_batch_size*/) {
  return move_pages(__func__, engine, Way::write, target, source_pages, destination_pages, pages, fields,
                    num_fields);
}

int ts_mooncake_read_pages(ts_mooncake_engine* engine, const char* target, const int64_t* source_pages,
                           const int64_t* destination_pages, size_t pages, const int64_t* fields,
                           size_t num_fields, size_t /*max_batch_size*/) {
  return move_pages(__func__, engine, Way::read, target, source_pages, destination_pages, pages, fields,
                    num_fields);
}
