// A call site is one instruction of one compiled program. All of the program's devices in this
// process share it.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ffi/common/decode.h"
#include "runtime/devices.h"
#include "runtime/settings.h"

namespace jaxreduce {

struct RankInfo {
  int group;  // an index into CallSite::groups
  int rank;
  int ranks;
  int first;  // where the group begins in the attribute `devices`
};

struct CallSite {
  explicit CallSite(const ffi::Dictionary& attributes)
      : fingerprint(Attribute<uint32_t>(attributes, "fingerprint")) {
    if (attributes.contains("timeout")) {
      timeout = std::chrono::milliseconds(Attribute<int32_t>(attributes, "timeout"));
    }
    // `devices` lists the groups one after the other.
    const auto devices = Attribute<ffi::Span<const int32_t>>(attributes, "devices");
    size_t first = 0;
    for (int32_t size : Attribute<ffi::Span<const int32_t>>(attributes, "group_sizes")) {
      if (size < 2 || size > kMaxRanks || first + size > devices.size()) {
        throw Error("a native call has a group of ", size, " ranks; it takes 2 to ", kMaxRanks);
      }
      Add({devices.begin() + first, devices.begin() + first + size}, first);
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

  // A compiled program is a cache. Its attributes mean something only to the version that wrote
  // them.
  static void RequireThisVersion(const ffi::Dictionary& attributes) {
    const auto theirs = attributes.get<std::string_view>("version");
    if (theirs.has_value() && *theirs == version) return;
    throw Error("this program was compiled with jaxreduce ",
                theirs.has_value() ? *theirs : "0.3.0 or earlier", ", and this is version ",
                version, ". Compile it again.");
  }

  static inline std::string version;
  static inline std::atomic<uint32_t> count = 0;
  static inline std::atomic<int> alive = 0;

  const uint32_t serial = ++count;  // unique within this process
  const uint32_t fingerprint;       // of the operation and its operands; the same in every process
  std::chrono::nanoseconds timeout = Timeout();
  std::vector<Devices> groups;    // those with a device in this process
  std::map<int, RankInfo> ranks;  // by ordinal

 private:
  void Add(const Devices& group, int first) {
    const size_t before = ranks.size();
    for (int rank = 0; rank < std::ssize(group); ++rank) {
      if (const auto ordinal = OrdinalOf(group[rank])) {
        ranks[*ordinal] = {static_cast<int>(groups.size()), rank, static_cast<int>(group.size()),
                           first};
      }
    }
    if (ranks.size() > before) groups.push_back(group);
  }
};

// The instantiate stage of every target. It runs once, when a program is compiled or loaded.
template <class Site>
ffi::ErrorOr<std::unique_ptr<Site>> Instantiate(ffi::Dictionary attributes) {
  std::unique_ptr<Site> site;
  ffi::Error error = Guard([&] {
    Site::RequireThisVersion(attributes);
    site = std::make_unique<Site>(attributes);
  });
  if (error.failure()) return ffi::Unexpected(std::move(error));
  return site;
}

}  // namespace jaxreduce
