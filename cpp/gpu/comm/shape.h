// What a kernel's grid depends on in its communicator.
#pragma once

#include <algorithm>
#include <cstdint>

#include "gpu/comm/workspace.h"
#include "platform/reach.h"

namespace jaxreduce::gpu {

// How the ranks of a group share their GPUs. Where those differ, it is the tightest case.
struct Colocation {
  int ranks_per_gpu;  // how many ranks, of any group, may be waiting on one GPU at once
  int sms;            // of a whole GPU
  int most_blocks;    // of a kernel, so that a rank leaves SMs to others, such as NCCL's
};

struct CommShape {
  int ranks;
  int sms;  // how many SMs of its GPU a rank may occupy
  Layout layout;
  GpuSet direct_gpus = {};  // the ranks' GPUs if they may touch each other's buffers, or none

  // A waiting block holds its SM, so the blocks of all ranks on a GPU must fit on it together.
  static CommShape Of(int ranks, Colocation colocation, int64_t workspace_bytes) {
    const int sms = std::max(1, colocation.sms / colocation.ranks_per_gpu);
    return {ranks, sms, Layout::Fit(workspace_bytes, ranks, std::min(sms, colocation.most_blocks))};
  }
};

}  // namespace jaxreduce::gpu
