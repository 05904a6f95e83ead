#include "support/library.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include "kvferry/outcome.hpp"

namespace kvferry {

Library::Library(std::string name)
    : name_(std::move(name)), handle_(dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr)
    throw Error(Status::unavailable, fmt::format("cannot load {}: {}", name_, dlerror()));
}

void* Library::find(const char* symbol, const char* version) const {
  return version != nullptr ? dlvsym(handle_, symbol, version) : dlsym(handle_, symbol);
}

void* Library::require(const char* symbol, const char* version) const {
  void* const address = find(symbol, version);
  if (address == nullptr) throw Error(Status::unavailable, fmt::format("{} lacks {}", name_, symbol));
  return address;
}

}  // namespace kvferry
