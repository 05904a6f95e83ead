#include "peer.hpp"

#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "common/catch.hpp"

namespace kvferry::test {
namespace {

// Returns the other end.
Descriptor connect_to(Descriptor& ours) {
  std::array ends{-1, -1};
  socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data());
  ours = Descriptor(ends[0], "make a socket pair");
  return {ends[1], "make a socket pair"};
}

}  // namespace

Peer::Peer(const std::string& role) {
  const Descriptor their_requests = connect_to(requests_);
  const Descriptor their_descriptors = connect_to(descriptors);
  const timeval patience{.tv_sec = 120, .tv_usec = 0};
  setsockopt(requests_.get(), SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);

  std::string program = std::filesystem::read_symlink("/proc/self/exe").replace_filename("cuda_test_peer");
  std::string argument = role;
  const std::array<char*, 3> arguments{program.data(), argument.data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, their_requests.get(), peer_requests);
  posix_spawn_file_actions_adddup2(&actions, their_descriptors.get(), peer_descriptors);
  const int error = posix_spawn(&process_, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  REQUIRE(error == 0);
}

Peer::~Peer() {
  if (process_ != 0) CHECK(finish() == 0);
}

void Peer::send(const Request& request) {
  const wire::Bytes message = wire::encode(request);
  REQUIRE(::send(requests_.get(), message.data(), message.size(), MSG_NOSIGNAL) > 0);
}

Reply Peer::receive() {
  wire::Bytes message(most_message_bytes);
  REQUIRE(recv(requests_.get(), message.data(), message.size(), 0) > 0);
  return wire::decode<Reply>(message);
}

Reply Peer::ask(const Request& request) {
  send(request);
  return receive();
}

int Peer::finish() {
  requests_ = {};
  descriptors = {};
  int status = 0;
  waitpid(std::exchange(process_, 0), &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace kvferry::test
