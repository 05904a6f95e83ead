/* The C ABI, as a C program sees it. */
#define _POSIX_C_SOURCE 200809L /* NOLINT(bugprone-reserved-identifier) */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tokenspeed_transfer_engine.h"

#define CHECK(condition) check((condition), #condition, __LINE__)

enum { page_bytes = 512, page_count = 64, pool_bytes = page_bytes * page_count, thread_count = 4 };

static unsigned char near_pool[pool_bytes];
static unsigned char far_pool[pool_bytes];
static ts_mooncake_engine* near;
static ts_mooncake_engine* far;
static char target[32];

static void check(int holds, const char* text, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s does not hold\n", line, text);
  exit(1);
}

static int64_t at(const unsigned char* pool, size_t page) { return (intptr_t)(pool + page * page_bytes); }

/* ThreadSanitizer cannot see the order that a shared ring gives. Registering takes a lock that transfers do.
 */
static void meet_far_engine(void) {
  static unsigned char spare;
  CHECK(ts_mooncake_register(far, &spare, 1) == 0 && ts_mooncake_unregister(far, &spare) == 0);
}

static int same_page(size_t near_page, size_t far_page) {
  meet_far_engine();
  return memcmp(near_pool + near_page * page_bytes, far_pool + far_page * page_bytes, page_bytes) == 0;
}

static size_t written_bytes(const unsigned char* pool) {
  size_t count = 0;
  for (size_t i = 0; i < pool_bytes; ++i) count += pool[i] != 0;
  return count;
}

/* Registering anew also leaves the near engine with stale ranges, which it has to get over by itself. */
static void fill_only(unsigned char* pool) {
  ts_mooncake_unregister(far, far_pool);
  memset(near_pool, 0, pool_bytes);
  memset(far_pool, 0, pool_bytes);
  for (size_t i = 0; i < pool_bytes; ++i) pool[i] = (unsigned char)(1 + i % 251);
  CHECK(ts_mooncake_register(far, far_pool, pool_bytes) == 0);
}

static void test_spans(void) {
  const uint64_t ours[] = {at(near_pool, 3), 0, at(near_pool, 1)};
  const uint64_t theirs[] = {at(far_pool, 0), 0, at(far_pool, 7)};
  const uint64_t lengths[] = {page_bytes, 0, page_bytes};
  fill_only(near_pool);
  CHECK(ts_mooncake_write(near, target, ours, theirs, lengths, 3) == 0);
  CHECK(same_page(3, 0) && same_page(1, 7) && written_bytes(far_pool) == 2 * page_bytes);
  fill_only(far_pool);
  CHECK(ts_mooncake_read(near, target, theirs, ours, lengths, 3) == 0);
  CHECK(same_page(3, 0) && same_page(1, 7) && written_bytes(near_pool) == 2 * page_bytes);
}

static void test_pages(void) {
  const int64_t ours[] = {5, 2, 9};
  const int64_t theirs[] = {1, 15, 3};
  const int64_t out[] = {at(near_pool, 0),  page_bytes, at(far_pool, 0), 2 * page_bytes, page_bytes,
                         at(near_pool, 32), page_bytes, at(far_pool, 1), 2 * page_bytes, page_bytes};
  const int64_t in[] = {at(far_pool, 1), 2 * page_bytes, at(near_pool, 32), page_bytes, page_bytes};
  fill_only(near_pool);
  CHECK(ts_mooncake_write_pages(near, target, ours, theirs, 3, out, 2, 4) == 0);
  for (size_t i = 0; i < 3; ++i)
    CHECK(same_page(ours[i], 2 * theirs[i]) && same_page(32 + ours[i], 1 + 2 * theirs[i]));
  CHECK(written_bytes(far_pool) == 6 * page_bytes);
  fill_only(far_pool);
  CHECK(ts_mooncake_read_pages(near, target, theirs, ours, 3, in, 1, 0) == 0);
  for (size_t i = 0; i < 3; ++i) CHECK(same_page(32 + ours[i], 1 + 2 * theirs[i]));
  CHECK(written_bytes(near_pool) == 3 * page_bytes);
}

static void test_refusals(void) {
  const uint64_t ours[] = {at(near_pool, 0), at(near_pool, 1)};
  const uint64_t lengths[] = {page_bytes, page_bytes};
  const uint64_t bad_seconds[] = {0, at(far_pool, page_count - 1) + 1, UINT64_MAX - 1};
  fill_only(near_pool);
  for (size_t i = 0; i < 3; ++i) {
    const uint64_t theirs[] = {at(far_pool, 0), bad_seconds[i]};
    CHECK(ts_mooncake_write(near, target, ours, theirs, lengths, 2) < 0);
  }
  CHECK(ts_mooncake_write(NULL, target, ours, ours, lengths, 1) < 0);
  CHECK(ts_mooncake_write(near, NULL, ours, ours, lengths, 1) < 0);
  CHECK(ts_mooncake_write(near, target, ours, NULL, lengths, 1) < 0);
  CHECK(ts_mooncake_write(near, "no port", ours, ours, lengths, 1) < 0);
  CHECK(ts_mooncake_write(near, NULL, NULL, NULL, NULL, 0) == 0);
  CHECK(ts_mooncake_read_pages(near, NULL, NULL, NULL, 0, NULL, 0, 0) == 0);

  const int64_t pages[] = {0, 1};
  const int64_t negative[] = {0, -1};
  const int64_t good[] = {at(near_pool, 0), page_bytes, at(far_pool, 0), page_bytes, page_bytes};
  const int64_t bad[] = {0, -1, 0, INT64_MAX, 0};
  CHECK(ts_mooncake_write_pages(near, target, pages, negative, 2, good, 1, 0) < 0);
  for (size_t i = 0; i < 5; ++i) {
    int64_t fields[10];
    for (size_t j = 0; j < 10; ++j) fields[j] = j == 5 + i ? bad[i] : good[j % 5];
    CHECK(ts_mooncake_write_pages(near, target, pages, pages, 2, fields, 2, 0) < 0);
  }
  CHECK(written_bytes(far_pool) == 0);

  CHECK(ts_mooncake_register(near, NULL, 1) < 0);
  CHECK(ts_mooncake_register(near, target, 0) < 0);
  CHECK(ts_mooncake_register(near, target, SIZE_MAX) < 0);
  CHECK(ts_mooncake_register(near, near_pool + 1, 1) < 0);
  CHECK(ts_mooncake_unregister(near, near_pool + 1) < 0);
  CHECK(ts_mooncake_create(NULL, "P2PHANDSHAKE", "rdma", "") == NULL);
  CHECK(ts_mooncake_rpc_port(NULL) < 0);
  ts_mooncake_destroy(NULL);
}

static void* write_share(void* first) {
  for (size_t page = *(size_t*)first; page < page_count; page += thread_count) {
    const uint64_t piece[] = {at(near_pool, page), at(far_pool, page), page_bytes};
    CHECK(ts_mooncake_write(near, target, &piece[0], &piece[1], &piece[2], 1) == 0);
  }
  return NULL;
}

static void test_threads(void) {
  pthread_t threads[thread_count];
  size_t firsts[thread_count];
  fill_only(near_pool);
  for (size_t i = 0; i < thread_count; ++i) {
    firsts[i] = i;
    CHECK(pthread_create(&threads[i], NULL, write_share, &firsts[i]) == 0);
  }
  for (size_t i = 0; i < thread_count; ++i) pthread_join(threads[i], NULL);
  for (size_t page = 0; page < page_count; ++page) CHECK(same_page(page, page));
}

int main(void) {
  setenv("KVFERRY_SECRET", "the tests' own secret", 1);
  if (getenv("KVFERRY_TEST_VERBS") != NULL) setenv("MC_FORCE_HCA", "1", 1);
  CHECK(ts_mooncake_abi_version() == 1);
  near = ts_mooncake_create("127.0.0.1", "P2PHANDSHAKE", "rdma", "");
  far = ts_mooncake_create("127.0.0.1", "P2PHANDSHAKE", "rdma", "");
  CHECK(near != NULL && far != NULL && ts_mooncake_rpc_port(near) != ts_mooncake_rpc_port(far));
  snprintf(target, sizeof target, "127.0.0.1:%d", ts_mooncake_rpc_port(far));
  CHECK(ts_mooncake_register(near, near_pool, pool_bytes) == 0);
  test_spans();
  test_pages();
  test_refusals();
  test_threads();
  ts_mooncake_destroy(near);
  ts_mooncake_destroy(far);
  return 0;
}
