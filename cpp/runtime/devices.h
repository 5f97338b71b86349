// A program names devices by JAX's ids, which are the same in every process. XLA tells a handler
// only its ordinal within this one.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace jaxreduce {

// A group's devices in rank order.
using Devices = std::vector<int>;

// Until this is called, every device is in this process, and its id is its ordinal.
void SetDevices(std::map<int, int> local_ordinals_by_id, std::map<int, int> processes_by_id);

// None for a device of another process.
std::optional<int> OrdinalOf(int device);

// Of the devices that SetDevices has named.
std::vector<int> LocalOrdinals();

// For messages: "device 5", or "device 5, of process 2" if that is another process.
std::string NameOf(int device);

}  // namespace jaxreduce
