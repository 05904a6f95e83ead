#pragma once

#include <string>

namespace kvferry {

/// A shared library, loaded at run time and never unloaded: drivers leave threads and exit handlers behind.
class Library {
 public:
  /// Throws Error, naming the library.
  explicit Library(std::string name);

  /// Null if the symbol is missing.
  [[nodiscard]] void* find(const char* symbol, const char* version = nullptr) const;

  /// Throws Error if the symbol is missing.
  template <class Function>
  void bind(Function*& function, const char* symbol, const char* version = nullptr) const {
    function = reinterpret_cast<Function*>(require(symbol, version));
  }

 private:
  [[nodiscard]] void* require(const char* symbol, const char* version) const;

  std::string name_;
  void* handle_;
};

}  // namespace kvferry
