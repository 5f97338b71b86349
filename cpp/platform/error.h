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

}  // namespace jaxreduce
