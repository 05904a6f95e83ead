#pragma once

#include <future>
#include <memory>

#include "kvferry/batch.hpp"
#include "transport/link.hpp"

namespace kvferry::test {

/// Starts a transfer of a copy of `batch`.
inline std::future<Outcome> submit(Link& link, const Batch& batch, Direction direction, Mark mark) {
  const auto owner = std::make_shared<Batch>(batch);
  const auto ended = std::make_shared<std::promise<Outcome>>();
  auto result = ended->get_future();
  link.submit({.direction = direction,
               .local = &owner->local(),
               .remote = &owner->remote(),
               .owner = owner,
               .mark = std::move(mark),
               .done = [ended](Outcome outcome) { ended->set_value(std::move(outcome)); }});
  return result;
}

}  // namespace kvferry::test
