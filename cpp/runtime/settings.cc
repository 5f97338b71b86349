#include "runtime/settings.h"

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "platform/error.h"

namespace jaxreduce {
namespace {

template <class Number>
Number Read(const char* name, Number fallback, Number least, Number most, const char* accepted) {
  const char* value = std::getenv(name);
  if (value == nullptr || *value == '\0') return fallback;
  const std::string_view text = value;
  Number number{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc{} || *end != '\0' || !(least <= number && number <= most)) {
    throw Error(name, " is '", text, "'. Set it to ", accepted, ", or unset it.");
  }
  return number;
}

}  // namespace

std::chrono::nanoseconds Timeout() {
  const std::chrono::duration<double> seconds(
      Read("JAXREDUCE_TIMEOUT", 600.0, 1e-3, 1e9, "a number of seconds from 0.001 to 1e9"));
  return std::chrono::duration_cast<std::chrono::nanoseconds>(seconds);
}

int64_t WorkspaceBytes() {
  return Read<int64_t>("JAXREDUCE_WORKSPACE_BYTES", 64 << 20, 64 << 10, 1 << 30,
                       "a whole number of bytes from 65536 to 1073741824");
}

bool AllowsDirect() { return Read("JAXREDUCE_DIRECT", 1, 0, 1, "0 or 1"); }

int CollectiveSms() { return Read("JAXREDUCE_SMS", 0, 1, 64, "a whole number from 1 to 64"); }

int MatmulTransferSms() {
  return Read("JAXREDUCE_MATMUL_TRANSFER_SMS", 0, 1, 36, "a whole number from 1 to 36");
}

int MatmulSpareSms() {
  return Read("JAXREDUCE_MATMUL_SPARE_SMS", 0, 0, 1024, "a whole number from 0 to 1024");
}

}  // namespace jaxreduce
