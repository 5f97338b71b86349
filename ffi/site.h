// A call site: one instruction of one compiled program, shared by all its devices in the process.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <utility>
#include <vector>

#include "comm/failure.h"
#include "comm/settings.h"
#include "core/collective.h"
#include "core/error.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreduce {

namespace ffi = xla::ffi;

struct Place {
  int group;  // an index into Site::groups
  int rank;
};

struct Site {
  // `devices` has the devices of all groups, one group after the other.
  Site(ffi::Span<const int32_t> devices, ffi::Span<const int32_t> group_sizes) {
    size_t first = 0;
    for (int32_t size : group_sizes) {
      if (size < 2 || size > kMaxRanks || first + size > devices.size()) {
        throw Error("a native call has a group of ", size, " ranks; it takes 2 to ", kMaxRanks);
      }
      groups.emplace_back(devices.begin() + first, devices.begin() + first + size);
      first += size;
    }
  }

  Place Find(int device) const {
    for (int group = 0; group < std::ssize(groups); ++group) {
      const auto at = std::ranges::find(groups[group], device);
      if (at != groups[group].end()) return {group, static_cast<int>(at - groups[group].begin())};
    }
    throw Error(
        "a program runs on device ", device,
        ", which is not in the mesh that it was lowered for. Lower it again for this mesh.");
  }

  static inline std::atomic<uint32_t> count = 0;

  const uint32_t serial = ++count;
  const std::chrono::nanoseconds timeout = Timeout();
  std::vector<Devices> groups;
};

}  // namespace jaxreduce
