// A call site: one instruction of one compiled program, shared by all its devices in the process.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <vector>

#include "core/collective.h"
#include "platform/error.h"
#include "runtime/devices.h"
#include "runtime/settings.h"
#include "xla/ffi/api/ffi.h"

namespace jaxreduce {

namespace ffi = xla::ffi;

struct RankInfo {
  int group;  // an index into Site::groups
  int rank;
};

struct CallSite {
  // `devices` has the devices of all groups, one group after the other.
  CallSite(ffi::Span<const int32_t> devices, ffi::Span<const int32_t> group_sizes,
           uint32_t fingerprint)
      : fingerprint(fingerprint) {
    size_t first = 0;
    for (int32_t size : group_sizes) {
      if (size < 2 || size > kMaxRanks || first + size > devices.size()) {
        throw Error("a native call has a group of ", size, " ranks; it takes 2 to ", kMaxRanks);
      }
      Add({devices.begin() + first, devices.begin() + first + size});
      first += size;
    }
    ++alive;
  }

  CallSite(const CallSite&) = delete;
  ~CallSite() { --alive; }

  RankInfo Find(int ordinal) const {
    if (const auto it = ranks.find(ordinal); it != ranks.end()) return it->second;
    throw Error(
        "a program runs on device ", ordinal,
        ", which is not in the mesh that it was lowered for. Lower it again for this mesh.");
  }

  static inline std::atomic<uint32_t> count = 0;
  static inline std::atomic<int> alive = 0;

  const uint32_t serial = ++count;  // tells all sites apart, within this process
  const uint32_t fingerprint;       // of the operation and its operands; the same in every process
  const std::chrono::nanoseconds timeout = Timeout();
  std::vector<Devices> groups;    // those with a device in this process
  std::map<int, RankInfo> ranks;  // by ordinal

 private:
  void Add(const Devices& group) {
    const size_t before = ranks.size();
    for (int rank = 0; rank < std::ssize(group); ++rank) {
      if (const auto ordinal = OrdinalOf(group[rank])) {
        ranks[*ordinal] = {static_cast<int>(groups.size()), rank};
      }
    }
    if (ranks.size() > before) groups.push_back(group);
  }
};

}  // namespace jaxreduce
