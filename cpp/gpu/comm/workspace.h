// The layout of a workspace, which is the memory that a rank's peers may always write to. In order:
//
//   a signal pad for each channel
//   two buffers for the direct protocol's announcements for each channel
//   the abort flag
//   two buffers of the low-latency protocol for each block
//   two buffers of the Simple protocol for each channel
//
// A channel joins one thread group to the same thread group on every other rank. Channels share
// nothing, so no kernel synchronizes across blocks.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/collective.h"
#include "core/partition.h"
#include "platform/arch.h"
#include "runtime/failure.h"

namespace jaxreduce::gpu {

inline constexpr int kMaxThreadGroups = 2;    // in a block
inline constexpr int kLowLatencyStages = 2;   // the shots of two-shot
inline constexpr int kArraysPerLaunch = 109;  // a kernel's argument has at most 4 KiB

struct alignas(kLineBytes) SignalPad {
  uint64_t signals[2][kMaxRanks];  // the latest of each peer, for even and for odd epochs
  uint64_t left[kMaxRanks];        // the direct call that each peer has left last
};

// What a rank announces for each array of a direct call.
struct alignas(kVectorBytes) PeerBuffers {
  const std::byte* input;
  std::byte* output;
};

// A peer that gives up writes its reason here. A peer in another process has no other way to.
struct alignas(kLineBytes) AbortFlag {
  Failure failure;
};

// The high half is a channel's epoch. The low half counts the kernels that have claimed the channel
// and not released it. The word belongs to one rank, and is outside the workspace.
struct alignas(32) ChannelState {
  unsigned long long word;
};

// Kernels keep a value per rank in registers, so their loops over ranks are unrolled: to 2, 4 or 8,
// skipping the ranks that a group lacks.
constexpr int UnrolledRanks(int ranks) { return ranks <= 2 ? 2 : ranks <= 4 ? 4 : kMaxRanks; }

template <int kUnrolledRanks>
JR_INLINE bool InGroup(int rank, int ranks) {
  return rank <= kUnrolledRanks / 2 || rank < ranks;  // half of the answers at compile time
}

// A low-latency buffer has a vector for each stage, sender and thread. With eight ranks a thread
// needs so many registers that a block is smaller.
constexpr int LowLatencyThreads(int ranks) { return ranks <= 4 ? kMaxThreads : 640; }
constexpr int LowLatencyBufferBytes(int ranks) {
  return kLowLatencyStages * UnrolledRanks(ranks) * LowLatencyThreads(ranks) * kVectorBytes;
}

struct Layout {
  int blocks;
  int low_latency_blocks;  // fewer, or none, in a small workspace
  int announced_arrays;    // likewise fewer than kArraysPerLaunch
  uint32_t announcements_offset;
  uint32_t low_latency_offset;
  uint32_t simple_offset;
  uint32_t simple_buffer_bytes;

  // Divides `bytes` among at most `max_blocks` blocks.
  static Layout Fit(int64_t bytes, int ranks, int max_blocks) {
    // Enough for a warp's worth from each rank in every buffer of the Simple protocol.
    constexpr int64_t kLeastBlockBytes = 64 << 10;
    Layout layout;
    layout.blocks = std::min<int64_t>(max_blocks, bytes / kLeastBlockBytes);
    const int64_t low_latency_block_bytes = 2 * LowLatencyBufferBytes(ranks);
    layout.low_latency_blocks =
        std::min<int64_t>(layout.blocks, bytes / 3 / low_latency_block_bytes);
    const int64_t array_bytes = layout.channels() * 2 * kMaxRanks * sizeof(PeerBuffers);
    layout.announced_arrays = std::min<int64_t>(kArraysPerLaunch, bytes / 16 / array_bytes);
    layout.announcements_offset = layout.channels() * sizeof(SignalPad);
    layout.low_latency_offset =
        layout.announcements_offset + layout.announced_arrays * array_bytes + sizeof(AbortFlag);
    layout.simple_offset =
        layout.low_latency_offset + layout.low_latency_blocks * low_latency_block_bytes;
    layout.simple_buffer_bytes =
        RoundDown((bytes - layout.simple_offset) / (2 * layout.channels()), kLineBytes);
    return layout;
  }

  int channels() const { return blocks * kMaxThreadGroups; }

  JR_INLINE AbortFlag& AbortFlagIn(std::byte* workspace) const {
    return reinterpret_cast<AbortFlag*>(workspace + low_latency_offset)[-1];
  }
};

// What a kernel knows about its communicator.
struct DeviceComm {
  ChannelState* channel_states;
  uint32_t* run;  // which run of a program this rank is in; set by its prologue
  int rank;
  int ranks;
  std::byte* own_workspace;
  std::byte* workspaces[kMaxRanks];  // where to send; what a rank sends itself stays on its GPU
  Layout layout;
  uint32_t site;      // the same on every rank, and different from call to call in a program
  Failure* failures;  // one per rank, in host memory
  uint64_t timeout_ns;
  ChannelState* all_channel_states[kMaxRanks];  // of the ranks in this process
  // Data for all peers is sent to the ranks in the bit set `peer_mask`, and that of rank p is found
  // in the workspace shared_by[p]. In host memory it is written once, and all peers read that copy.
  uint32_t peer_mask;
  const std::byte* shared_by[kMaxRanks];
};

}  // namespace jaxreduce::gpu
