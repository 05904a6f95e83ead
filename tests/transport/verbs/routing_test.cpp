#include "transport/routing.hpp"

#include <numeric>

#include "common/catch.hpp"
#include "kvferry/batch.hpp"
#include "transport/extent.hpp"

namespace kvferry::test {
namespace {

using Pages = std::vector<std::uint32_t>;

Pages counting(std::uint32_t count, std::uint32_t step) {
  Pages pages(count);
  for (std::uint32_t i = 0; i < count; ++i) pages[i] = i * step;
  return pages;
}

Route route_of(const Batch& batch) { return choose_route(batch.local(), batch.remote(), 1024); }

Route route_of(const Pages& local, const Pages& remote, const PageField& field) {
  return route_of(Batch().add_pages(local, remote, {&field, 1}));
}

TEST_CASE("spans are judged after merging those that are neighbours on both sides") {
  const auto spans = [](std::uint64_t local_step, std::uint64_t remote_step) {
    Batch batch;
    for (std::uint64_t i = 0; i < 1000; ++i) batch.add({}, {}, {i * local_step, i * remote_step, 256});
    return batch;
  };
  CHECK(route_of(spans(256, 256)) == Route::direct);
  CHECK(route_of(spans(256, 512)) == Route::packed);
  CHECK(route_of(spans(512, 256)) == Route::packed);
  CHECK(route_of(spans(512, 512).add({}, {}, {1 << 20, 1 << 20, min_direct_bytes - 1})) == Route::packed);
  CHECK(route_of(spans(512, 512).add({}, {}, {1 << 20, 1 << 20, min_direct_bytes})) == Route::split);
}

TEST_CASE("repeats and pages merge where they touch on both sides") {
  const Pages gaps = counting(200, 2);
  const Pages row = counting(200, 1);
  PageField field{.local_stride = 4096, .remote_stride = 4096, .length = 256};
  field.outer = {4, 1024, 1024};
  field.inner = {4, 256, 256};
  CHECK(route_of(gaps, gaps, field) == Route::direct);
  field.outer.remote_stride = 2048;
  CHECK(route_of(gaps, gaps, field) == Route::packed);

  const PageField token{.local_stride = 256, .remote_stride = 256, .length = 256};
  CHECK(route_of(row, row, token) == Route::direct);
  CHECK(route_of(row, gaps, token) == Route::packed);
  CHECK(route_of(row, row, {.local_stride = 256, .remote_stride = 512, .length = 256}) == Route::packed);
}

TEST_CASE("a page list is split by the length of its stretches, field by field") {
  Pages pages = counting(200, 2);
  pages.resize(200 + 2000);
  std::iota(pages.begin() + 200, pages.end(), 1000);
  const std::vector<PageField> fields{{.local_stride = 256, .remote_stride = 256, .length = 256},
                                      {.local_stride = 8, .remote_stride = 8, .length = 4},
                                      {.local_stride = 4096, .remote_stride = 4096, .length = 2048}};
  const Batch batch = Batch().add_pages(pages, pages, fields);
  REQUIRE(route_of(batch) == Route::split);
  const Halves halves = split(batch.local(), batch.remote(), 1024);
  CHECK(measure(halves.small.remote).bytes == 200 * 256 + 2200 * 4);
  CHECK(measure(halves.large.remote).bytes == 2000 * 256 + 2200 * 2048);
}

TEST_CASE("routing does not walk the pieces") {
  const PageField endless{
      .length = 1, .outer = {1U << 24U, 1U << 26U, 1U << 26U}, .inner = {1U << 24U, 2, 2}};
  const Batch batch = Batch().add_pages(Pages{0}, Pages{0}, {&endless, 1}).add({}, {}, {0, 0, 1 << 20});
  REQUIRE(route_of(batch) == Route::split);
  CHECK(measure(split(batch.local(), batch.remote(), 1024).small.local).pieces == std::uint64_t{1} << 48U);
}

}  // namespace
}  // namespace kvferry::test
