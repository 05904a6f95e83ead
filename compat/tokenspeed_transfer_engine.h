/* TokenSpeed's transfer ABI, version 1, on kvferry. Threads: any thread may call anything here, at the same
 * time, except that an engine must not be destroyed while it is in use.
 *
 * Calls that return an int give 0 on success and a negative value on failure, whose cause is logged. A
 * target is the peer's session id: HOST:PORT, or [HOST]:PORT for IPv6. Transfers block until their bytes are
 * in place, check every span before any byte moves, and succeed at once if they are empty. */
#ifndef KVFERRY_TOKENSPEED_TRANSFER_ENGINE_H
#define KVFERRY_TOKENSPEED_TRANSFER_ENGINE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct ts_mooncake_engine ts_mooncake_engine; /* NOLINT(modernize-use-using) */

int ts_mooncake_abi_version(void);

/* NULL on failure. `metadata` is "P2PHANDSHAKE". `protocol` chooses nothing: each peer gets the fastest
 * transport that works. `device_name` lists RDMA devices, with commas, or is "" for all. */
ts_mooncake_engine* ts_mooncake_create(const char* host, const char* metadata, const char* protocol,
                                       const char* device_name);
void ts_mooncake_destroy(ts_mooncake_engine* engine);
/* The listening port, or a negative value. */
int ts_mooncake_rpc_port(ts_mooncake_engine* engine);

/* Host or GPU memory, which overlaps no other range of this engine. */
int ts_mooncake_register(ts_mooncake_engine* engine, void* address, size_t length);
int ts_mooncake_unregister(ts_mooncake_engine* engine, void* address);

/* Sources are local for a write, and the peer's for a read. */
int ts_mooncake_write(ts_mooncake_engine* engine, const char* target, const uint64_t* sources,
                      const uint64_t* destinations, const uint64_t* lengths, size_t count);
int ts_mooncake_read(ts_mooncake_engine* engine, const char* target, const uint64_t* sources,
                     const uint64_t* destinations, const uint64_t* lengths, size_t count);

/* A field is five values: source base, source stride, destination base, destination stride and length. It
 * copies that length for each pair of pages, at base + page x stride. `max_batch_size` is not needed, because
 * the pages are never expanded into spans. */
int ts_mooncake_write_pages(ts_mooncake_engine* engine, const char* target, const int64_t* source_pages,
                            const int64_t* destination_pages, size_t pages, const int64_t* fields,
                            size_t num_fields, size_t max_batch_size);
int ts_mooncake_read_pages(ts_mooncake_engine* engine, const char* target, const int64_t* source_pages,
                           const int64_t* destination_pages, size_t pages, const int64_t* fields,
                           size_t num_fields, size_t max_batch_size);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif

#endif
