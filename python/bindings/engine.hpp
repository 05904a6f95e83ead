// An engine, and the tensors that are registered with it. Everything here needs the GIL.
#pragma once

#include <map>
#include <mutex>
#include <set>

#include "kvferry/engine.hpp"
#include "kvferry/ready.hpp"
#include "lifetime.hpp"
#include "tensor.hpp"

namespace kvferry::python {

class Registration;
using Registrations = std::multimap<const std::byte*, Registration*>;

/// A region, and the tensor that stays alive for it. Only Python's threads hold one, so that the engine's
/// never need the GIL.
class Registration : public std::enable_shared_from_this<Registration> {
 public:
  Registration(Registrations& all, Region owned, std::optional<Tensor> tensor);
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() { close(); }

  void close();

  const LocalRegion region;
  const std::span<std::byte> bytes;
  /// Keeps the bytes mapped. A copy does so past close().
  std::shared_ptr<void> memory;

 private:
  Registrations& all_;
  std::optional<Registrations::iterator> entry_;
  Region owned_;
  std::once_flag unregistered_;
  unsigned born_ = generation();
};

/// Keeps memory registered. Its owner must keep the engine alive.
using Holds = std::vector<std::shared_ptr<Registration>>;

struct Place {
  LocalRegion region{};
  std::uint64_t offset = 0;
};

class PyEngine {
 public:
  explicit PyEngine(const EngineConfig& config);
  PyEngine(const PyEngine&) = delete;
  PyEngine& operator=(const PyEngine&) = delete;
  ~PyEngine() { close(); }

  void close();
  /// Throws Error once it is closed.
  [[nodiscard]] Engine& get() const;

  /// These stay registered until remove() or close().
  std::shared_ptr<Registration> add(Region region, std::optional<Tensor> tensor);
  void remove(const std::shared_ptr<Registration>& registration);
  [[nodiscard]] Region register_bytes(std::span<std::byte> bytes, std::string name) const;

  /// Finds `bytes` of `tensor` in a region, or registers them for as long as `holds` has them.
  Place place(const Tensor& tensor, std::span<std::byte> bytes, Holds& holds);
  /// The same, but the bytes are the whole region.
  LocalRegion whole_region(const Tensor& tensor, Holds& holds);

  /// `given`, or for GPU memory the end of what its producer's stream has queued.
  [[nodiscard]] std::optional<Ready> ready_for(const Producer& producer, const Ready* given) const;
  /// Keeps `value` alive until the engine drops what this returns.
  std::shared_ptr<void> keep(nb::object value);

  Life life{"engine"};

 private:
  std::shared_ptr<Registration> track(Region region, std::optional<Tensor> tensor);

  Registrations registrations_;
  std::size_t longest_ = 0;
  std::set<std::shared_ptr<Registration>> added_;
  std::vector<std::pair<std::weak_ptr<void>, nb::object>> kept_;
  Owned<Engine> engine_;
};

struct PyRegion {
  void close();
  /// Throws Error once it is closed.
  [[nodiscard]] LocalRegion local() const;

  Ref<PyEngine> engine;
  std::shared_ptr<Registration> registration;
  nb::object tensor;
  Life life{"region", &engine->life};
};

}  // namespace kvferry::python
