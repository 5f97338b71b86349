#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace jaxreduce {

template <class... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// What cpp/ throws. The FFI layer hands its message to XLA or to Python.
class Error : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Error(const Parts&... parts) : std::runtime_error(Concat("jaxreduce: ", parts...)) {}
};

// Follows a switch over an enum. With -Werror=switch, only an invalid value gets this far.
template <class Enum>
[[noreturn, gnu::noinline]] void ThrowUnsupported(const char* what, Enum value) {
  throw Error("this call does not support the ", what, " number ", static_cast<int>(value));
}

}  // namespace jaxreduce
