// Which tensors an engine keeps alive, and for how long.
#include "engine.hpp"
#include "kvferry/gpu.hpp"

namespace kvferry::python {

Registration::Registration(Registrations& all, Region owned, std::optional<Tensor> tensor)
    : region(owned),
      bytes(owned.bytes()),
      memory(tensor ? std::make_shared<Tensor>(std::move(*tensor)) : nullptr),
      all_(all),
      entry_(all.emplace(bytes.data(), this)),
      owned_(std::move(owned)) {}

void Registration::close() {
  if (const auto entry = std::exchange(entry_, std::nullopt)) all_.erase(*entry);
  if (born_ == generation()) {
    const NoGil unlocked;
    std::call_once(unregistered_, [this] { owned_.reset(); });  // A second thread waits for the first.
  }
  std::exchange(memory, nullptr);
}

PyEngine::PyEngine(const EngineConfig& config) {
  const NoGil unlocked;
  engine_.reset(new Engine(config));  // NOLINT(modernize-make-unique): it has a deleter of its own.
}

void PyEngine::close() {
  if (!life.end()) return;
  {
    const NoGil unlocked;
    engine_->close();
  }
  while (!added_.empty()) remove(std::shared_ptr(*added_.begin()));
  std::exchange(kept_, {});
}

Engine& PyEngine::get() const {
  life.check();
  return *engine_;
}

Region PyEngine::register_bytes(std::span<std::byte> bytes, std::string name) const {
  Engine& engine = get();
  const NoGil unlocked;  // An RDMA device pins every page.
  return engine.register_memory(bytes.data(), bytes.size(), std::move(name));
}

std::shared_ptr<Registration> PyEngine::track(Region region, std::optional<Tensor> tensor) {
  longest_ = std::max(longest_, region.size());
  return std::make_shared<Registration>(registrations_, std::move(region), std::move(tensor));
}

std::shared_ptr<Registration> PyEngine::add(Region region, std::optional<Tensor> tensor) {
  return *added_.insert(track(std::move(region), std::move(tensor))).first;
}

void PyEngine::remove(const std::shared_ptr<Registration>& registration) {
  added_.erase(registration);
  registration->close();
}

Place PyEngine::place(const Tensor& tensor, std::span<std::byte> bytes, Holds& holds) {
  if (bytes.empty()) return {};
  for (auto entry = registrations_.upper_bound(bytes.data()); entry != registrations_.begin();) {
    Registration& found = *(--entry)->second;
    const auto offset = static_cast<std::uint64_t>(bytes.data() - found.bytes.data());
    if (offset + bytes.size() > longest_) break;
    if (offset + bytes.size() > found.bytes.size()) continue;
    holds.push_back(found.shared_from_this());
    return {found.region, offset};
  }
  return {holds.emplace_back(track(register_bytes(bytes, {}), tensor))->region};
}

LocalRegion PyEngine::whole_region(const Tensor& tensor, Holds& holds) {
  const std::span<std::byte> bytes = tensor.bytes();
  Holds found;
  const Place within = place(tensor, bytes, found);
  const bool whole = !found.empty() && within.region.size == bytes.size();
  return holds.emplace_back(whole ? found.front() : track(register_bytes(bytes, {}), tensor))->region;
}

// DLPack makes any other producer's work precede the default stream.
std::optional<Ready> PyEngine::ready_for(const Producer& producer, const Ready* given) const {
  if (given != nullptr) return *given;
  if (!producer.gpu) return std::nullopt;
  std::uintptr_t stream = 0;
  if (producer.torch) {
    const nb::object current = python_name<"current_stream", "torch.cuda">()(*producer.gpu);
    stream = nb::cast<std::uintptr_t>(current.attr("cuda_stream"));
  }
  return ready_after_stream(get(), *producer.gpu, pointer_at<CUstream_st>(stream));
}

std::shared_ptr<void> PyEngine::keep(nb::object value) {
  std::vector<nb::object> dropped;  // Their finalisers may call back, so they go last.
  std::erase_if(kept_, [&](const auto& entry) {
    if (!entry.first.expired()) return false;
    dropped.push_back(entry.second);
    return true;
  });
  auto token = std::make_shared<char>();
  kept_.emplace_back(token, std::move(value));
  return token;
}

void PyRegion::close() {
  if (life.end()) engine->remove(registration);
  std::exchange(tensor, nb::none());
}

LocalRegion PyRegion::local() const {
  life.check();
  return registration->region;
}

}  // namespace kvferry::python
