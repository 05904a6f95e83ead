#include "engine/fanout/sharing.hpp"

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "support/passing.hpp"
#include "transport/cuda/classify.hpp"
#include "transport/listener.hpp"

namespace kvferry::fanout {
namespace {

/// Where a rank takes connections for its descriptors. Any local user can connect, so a rank proves itself by
/// the password, which crossed only the group's links.
struct Door {
  std::string name = std::string(1, '\0') + "kvferry-gpu-" + random_token();
  std::uint64_t password = random_number();

  static auto members(auto& self) { return std::tie(self.name, self.password); }
};

struct Offer {
  wire::Bytes description{};
  Door door{};

  static auto members(auto& self) { return std::tie(self.description, self.door); }
};

Descriptor knock(const Door& door, Rank rank) {
  Descriptor socket = make_socket(AF_UNIX);
  sockaddr_un address{AF_UNIX, {}};
  const std::size_t length = door.name.copy(address.sun_path, sizeof address.sun_path);
  if (connect(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + length)) != 0 ||
      !send_parcel(socket.get(), door.password ^ rank)) {
    throw_errno(
        "reach a rank over a Unix socket (descriptors pass only within one host and network namespace)");
  }
  return socket;
}

// Every rank has knocked already. They are served by rank, in the order in which they wait.
std::map<Rank, Descriptor> let_in(const Listener& listener, const Door& door, Rank size) {
  std::map<Rank, Descriptor> ranks;
  while (ranks.size() + 1 < size) {
    Descriptor socket(accept4(listener.socket.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC),
                      "accept a rank's connection");
    const std::optional<Parcel> parcel = receive_parcel(socket.get());
    if (parcel && (parcel->label ^ door.password) < size)
      ranks.emplace(parcel->label ^ door.password, std::move(socket));
  }
  return ranks;
}

class Sharing {
 public:
  Sharing(Mesh& mesh, std::span<std::byte> mine) : mesh_(mesh), mine_(mine) {}

  SharedGpuMemory run() {
    const Bodies kinds = on_every_rank([&] {
      const cuda::MemoryFacts facts = cuda::classify(mine_);
      if (facts.gpu == nullptr) throw Error(Status::invalid_argument, "the range to share is not GPU memory");
      device_ = facts.gpu->ordinal;
      return wire::encode(handle_kinds(mine_));
    });
    Outcome failure{Status::unavailable,
                    "there is no kind of handle that every rank's GPU memory exports as"};
    for (const HandleKind kind : {HandleKind::fabric, HandleKind::posix_descriptor, HandleKind::legacy_ipc}) {
      const auto has_it = [&](const wire::Bytes& list) {
        const auto offered = wire::decode<std::vector<HandleKind>>(list);
        return std::ranges::count(offered, kind) > 0;
      };
      try {
        if (std::ranges::all_of(kinds, has_it)) return share_as(kind);
      } catch (const Error& error) {  // Ranks that can all make FABRIC handles need not share a domain.
        failure = error.outcome();
      }
    }
    throw Error(failure);
  }

 private:
  // So that all ranks fail together, and go on together.
  Bodies on_every_rank(const std::function<wire::Bytes()>& work) {
    Word word{"the sharing of GPU memory"};
    try {
      word.body = work();
    } catch (const Error& error) {
      word.outcome = error.outcome();
    }
    return mesh_.exchange({call_, steps_++}, word, deadline_);
  }

  [[nodiscard]] std::chrono::milliseconds time_left() const {
    return std::chrono::ceil<std::chrono::milliseconds>(deadline_ - Clock::now());
  }

  SharedGpuMemory share_as(HandleKind kind) {
    const bool by_socket = kind == HandleKind::posix_descriptor;
    const Door door;
    std::optional<GpuExport> ours;
    Listener listener;
    const Bodies offers = on_every_rank([&] {
      if (by_socket) listener = listen_on_this_host(door.name);
      return wire::encode(Offer{ours.emplace(mine_, kind).description(), door});
    });

    std::vector<Descriptor> knocked(mesh_.size());
    on_every_rank([&] {
      for (Rank owner = 0; by_socket && owner < mesh_.size(); ++owner) {
        if (owner != mesh_.rank())
          knocked[owner] = knock(wire::decode<Offer>(offers[owner]).door, mesh_.rank());
      }
      return wire::Bytes();
    });

    SharedGpuMemory shared{kind};
    on_every_rank([&] {
      // A failure closes these at once, which ends the other ranks' waits.
      const std::vector<Descriptor> owners = std::move(knocked);
      const Listener open = std::move(listener);
      const auto importers = by_socket ? let_in(open, door, mesh_.size()) : std::map<Rank, Descriptor>();
      for (Rank owner = 0; owner < mesh_.size(); ++owner) {
        if (owner == mesh_.rank()) {
          for (const auto& [rank, socket] : importers) ours->send_descriptors(socket.get(), time_left());
          shared.by_rank.emplace_back(mine_, std::shared_ptr<void>(std::shared_ptr<void>(), mine_.data()));
        } else {
          shared.by_rank.push_back(import_gpu_memory(device_, wire::decode<Offer>(offers[owner]).description,
                                                     owners[owner].get(), time_left()));
        }
      }
      return wire::Bytes();
    });
    return shared;
  }

  Mesh& mesh_;
  const std::span<std::byte> mine_;
  const std::uint64_t call_ = mesh_.next_call();
  const Clock::time_point deadline_ = mesh_.deadline();
  std::uint64_t steps_ = 0;
  int device_ = 0;
};

}  // namespace

SharedGpuMemory share_gpu_memory(Mesh& mesh, std::span<std::byte> mine) { return Sharing(mesh, mine).run(); }

}  // namespace kvferry::fanout
