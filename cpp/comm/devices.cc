#include "comm/devices.h"

#include <mutex>
#include <utility>

namespace jaxreduce {
namespace {

std::mutex mutex;
std::optional<std::map<int, int>> ordinals;

}  // namespace

void SetLocalDevices(std::map<int, int> ordinals_by_id) {
  std::lock_guard lock(mutex);
  ordinals = std::move(ordinals_by_id);
}

std::optional<int> OrdinalOf(int device) {
  std::lock_guard lock(mutex);
  if (!ordinals) return device;
  const auto it = ordinals->find(device);
  return it == ordinals->end() ? std::nullopt : std::optional(it->second);
}

}  // namespace jaxreduce
