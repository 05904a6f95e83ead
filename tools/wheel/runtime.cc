// What GCC 7's libstdc++ does not export, and whose copy in a newer one's archive would bring state of its
// own.
#include <exception>
#include <stdexcept>

// Those moves leave behind a private empty string, which the shared destructor would free. A copy is as
// cheap.
std::logic_error::logic_error(logic_error&& other) noexcept : logic_error(other) {}
std::runtime_error::runtime_error(runtime_error&& other) noexcept : runtime_error(other) {}

// That one would ignore the host's handler.
namespace __cxxabiv1 {
[[noreturn]] void __terminate(std::terminate_handler) noexcept { std::terminate(); }
}  // namespace __cxxabiv1
