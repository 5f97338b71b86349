// A program names devices by JAX's ids, which are the same in every process. XLA tells a handler
// only its ordinal within this one.
#pragma once

#include <map>
#include <optional>
#include <vector>

namespace jaxreduce {

// A group's devices in rank order.
using Devices = std::vector<int>;

// Until this is called, every device is in this process, and its id is its ordinal.
void SetLocalDevices(std::map<int, int> ordinals_by_id);

// None for a device of another process.
std::optional<int> OrdinalOf(int device);

}  // namespace jaxreduce
