#include "clique.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace kvferry::doubles::nccl {
namespace {

void wait_until(const auto& condition) {
  while (!condition()) usleep(50);
}

}  // namespace

void misuse(std::string_view what) {
  std::fprintf(stderr, "NCCL double: %.*s\n", static_cast<int>(what.size()), what.data());
  std::abort();
}

Invitation Invitation::make() {
  const int file = memfd_create("nccl-double", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, sizeof(Clique::Hall)) != 0) misuse("cannot make a memory file");
  return {getpid(), file};
}

Clique::Clique(const Invitation& invitation, int size, int rank, std::size_t place) : rank_(rank) {
  const std::string path =
      "/proc/" + std::to_string(invitation.process) + "/fd/" + std::to_string(invitation.file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  void* const mapped = mmap(nullptr, sizeof(Hall), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (mapped == MAP_FAILED) misuse("the unique id is not that of a live process");
  ::close(file);
  hall_ = static_cast<Hall*>(mapped);
  seats_ = std::span(hall_->seats).first(size);
  Seat& seat = seats_[rank];
  seat.size = size;
  seat.place = place;
  if (seat.state.exchange(State::joined) != State::absent) misuse("a rank has joined twice");
}

Clique::~Clique() { munmap(hall_, sizeof(Hall)); }

bool Clique::complete() const {
  return std::ranges::all_of(seats_, [&](const Seat& seat) {
    if (seat.state == State::absent) return false;
    if (seat.size != std::ssize(seats_)) misuse("the ranks disagree on how many they are");
    return true;
  });
}

bool Clique::shares_a_gpu() const {
  return std::ranges::any_of(
      seats_, [&](const Seat& seat) { return std::ranges::count(seats_, seat.place, &Seat::place) > 1; });
}

bool Clique::barrier() {
  const std::uint64_t number = ++seats_[rank_].barriers;
  bool passed = false;
  wait_until([&] {
    passed = std::ranges::all_of(seats_, [&](const Seat& seat) { return seat.barriers >= number; });
    return passed ||
           std::ranges::any_of(seats_, [](const Seat& seat) { return seat.state == State::aborted; });
  });
  return passed;
}

void Clique::exchange(const Step& step, std::span<std::byte> chunk) {
  if (std::ranges::any_of(seats_, [](const Seat& seat) { return seat.state == State::aborted; })) return;
  seats_[rank_].step = step;
  if (rank_ == step.root) std::memcpy(hall_->mailbox.data(), chunk.data(), step.bytes);
  if (!barrier()) return;
  if (std::ranges::count(seats_, step, &Seat::step) != std::ssize(seats_))
    misuse("the ranks disagree on the order, the grouping, the root or the size of their collectives");
  if (rank_ != step.root) std::memcpy(chunk.data(), hall_->mailbox.data(), step.bytes);
  barrier();
}

void Clique::abort() { seats_[rank_].state = State::aborted; }

void Clique::close() {
  seats_[rank_].state = State::closed;
  wait_until([&] {
    return std::ranges::all_of(seats_, [](const Seat& seat) { return seat.state >= State::closed; });
  });
}

}  // namespace kvferry::doubles::nccl
