#include "support/interrupt.hpp"

#include <utility>

namespace kvferry {
namespace {

thread_local Interruptible* current = nullptr;

}  // namespace

Interruptible::Interruptible(std::function<bool()> wanted)
    : wanted_(std::move(wanted)), outer_(std::exchange(current, this)) {}

Interruptible::~Interruptible() { current = outer_; }

bool Interruptible::present() { return current != nullptr; }

bool Interruptible::interrupted() {
  Interruptible* const self = current;
  if (self == nullptr) return false;
  const Clock::time_point now = Clock::now();
  if (self->interrupted_ || now < self->next_question_) return self->interrupted_;
  self->next_question_ = now + period;
  current = nullptr;  // `wanted` may call the library itself, as a signal handler in Python can.
  self->interrupted_ = self->wanted_();
  current = self;
  return self->interrupted_;
}

}  // namespace kvferry
