// What the kernels' planner knows about a communicator. It is plain data, so `explain` can ask the
// planner without setting a communicator up.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "gpu/comm/workspace.h"
#include "platform/reach.h"

namespace jaxreduce::gpu {

// How a rank's GPU is shared.
struct GpuShare {
  int ranks_per_gpu;  // how many ranks, of any group, may be waiting on that GPU at once
  int sms;            // of the whole GPU
};

// Where a rank finds its peers' workspaces.
enum class Link {
  kLocal,  // as near as its own memory: the ranks are one GPU in one process
  kPeer,
  kHost,  // in host memory, as its own workspace is
};

struct CommShape {
  int ranks;
  int ranks_per_gpu;  // on the GPU that has most
  int sms;            // how many SMs of its GPU a rank may occupy
  Link link;
  Layout layout;
  GpuSet direct_gpus = {};      // the ranks' GPUs if they may touch each other's buffers, or none
  bool has_fast_reads = false;  // PCIe carries a read from a peer far more slowly than a write

  // `shares` has an entry for each rank.
  static CommShape Of(std::span<const GpuShare> shares, int64_t workspace_bytes, Link link) {
    // A waiting block holds its SM, so the blocks of all ranks on a GPU must fit on it together.
    auto sms_if_shared_by = [&](int least_ranks) {
      int fewest = INT32_MAX;
      for (auto [ranks_per_gpu, sms] : shares) {
        fewest = std::min(fewest, std::max(1, sms / std::max(ranks_per_gpu, least_ranks)));
      }
      return fewest;
    };
    // A rank with a GPU of its own leaves two thirds of it to other kernels, such as NCCL's.
    constexpr int kMaxBlocks = 36;
    const int ranks = shares.size(), blocks = std::min(kMaxBlocks, sms_if_shared_by(3));
    const int ranks_per_gpu = std::ranges::max(shares, {}, &GpuShare::ranks_per_gpu).ranks_per_gpu;
    return {ranks, ranks_per_gpu, sms_if_shared_by(1), link,
            Layout::Fit(workspace_bytes, ranks, blocks)};
  }
};

}  // namespace jaxreduce::gpu
