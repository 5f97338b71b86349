#include "runtime/devices.h"

#include <mutex>
#include <utility>

#include "platform/error.h"

namespace jaxreduce {
namespace {

std::mutex devices_mutex;
std::optional<std::map<int, int>> ordinals;
std::map<int, int> processes;

}  // namespace

void SetDevices(std::map<int, int> local_ordinals_by_id, std::map<int, int> processes_by_id) {
  std::lock_guard lock(devices_mutex);
  ordinals = std::move(local_ordinals_by_id);
  processes = std::move(processes_by_id);
}

std::optional<int> OrdinalOf(int device) {
  std::lock_guard lock(devices_mutex);
  if (!ordinals) return device;
  const auto it = ordinals->find(device);
  return it == ordinals->end() ? std::nullopt : std::optional(it->second);
}

std::vector<int> LocalOrdinals() {
  std::lock_guard lock(devices_mutex);
  if (!ordinals) return {};
  std::vector<int> found;
  for (const auto& [device, ordinal] : *ordinals) found.push_back(ordinal);
  return found;
}

std::string NameOf(int device) {
  if (OrdinalOf(device)) return Concat("device ", device);
  std::lock_guard lock(devices_mutex);
  return Concat("device ", device, ", of process ", processes[device]);
}

}  // namespace jaxreduce
