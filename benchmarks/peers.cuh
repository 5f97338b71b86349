// Sets up and launches vLLM's and TensorRT-LLM's all-reduce kernels, from FlashInfer's headers.
#pragma once

#include <algorithm>
#include <vector>

#include "core/norm.h"
#include "flashinfer/comm/trtllm_allreduce_fusion.cuh"
#include "flashinfer/comm/vllm_custom_all_reduce.cuh"
#include "rig.h"

namespace jaxreduce::gpu {

namespace trt = flashinfer::trtllm_allreduce_fusion;

// Owns device memory for a peer.
class Arena {
 public:
  template <class T = void>
  T* Zeros(int64_t bytes) {
    memory_.push_back(Allocate(bytes, Placement::kDevice, "a peer"));
    return reinterpret_cast<T*>(memory_.back().get());
  }

  template <class T>
  T* Copy(const std::vector<T>& values) {
    T* copy = Zeros<T>(values.size() * sizeof(T));
    Check(cudaMemcpy(copy, values.data(), values.size() * sizeof(T), cudaMemcpyDefault),
          "can't copy");
    return copy;
  }

 private:
  std::vector<Memory> memory_;
};

// Reads its input from a buffer that all ranks have registered.
template <int kRanks>
class Vllm {
 public:
  Vllm(Rig& rig, int64_t max_bytes) : rig_(rig) {
    for (int rank = 0; rank < kRanks; ++rank) {
      registered_.ptrs[rank] = arena_.Zeros(max_bytes);
      signals_.signals[rank] = arena_.Zeros<vllm::Signal>(sizeof(vllm::Signal) + max_bytes);
    }
    registered_on_device_ = arena_.Copy(std::vector{registered_});
  }

  void Stage(int rank, int64_t bytes) {
    Check(cudaMemcpyAsync(const_cast<void*>(registered_.ptrs[rank]), rig_.input(rank), bytes,
                          cudaMemcpyDeviceToDevice, rig_.stream(rank)),
          "can't stage");
  }

  void Run(int rank, int64_t bytes, int stages) {
    constexpr int kThreads = 512;
    const int vectors = bytes / kVectorBytes;
    const int blocks = std::min<int>(rig_.shape().layout.blocks, CeilDiv(vectors, kThreads));
    const auto kernel = stages == 1 ? vllm::cross_device_reduce_1stage<__nv_bfloat16, kRanks>
                                    : vllm::cross_device_reduce_2stage<__nv_bfloat16, kRanks>;
    kernel<<<blocks, kThreads, 0, rig_.stream(rank)>>>(
        registered_on_device_, signals_, signals_.signals[rank],
        static_cast<__nv_bfloat16*>(rig_.output(rank)), rank, vectors);
  }

 private:
  Rig& rig_;
  Arena arena_;
  vllm::RankData registered_;
  vllm::RankData* registered_on_device_;
  vllm::RankSignals signals_;
};

// The one-shot Lamport kernel. Above kMaxBytes its grids no longer fit on one GPU together.
template <int kRanks>
class TensorRtLlm {
 public:
  static constexpr int64_t kMaxBytes = 64 << 10;

  explicit TensorRtLlm(Rig& rig) : rig_(rig) {
    constexpr int kBufferBytes = 4 << 20;
    const std::vector<uint32_t> empty_buffers(3 * kBufferBytes / 4, 0x80000000);
    // Per rank: a buffer and a barrier that this kernel doesn't use, then its three buffers.
    std::vector<void*> table(3 * kRanks + 1);
    for (int rank = 0; rank < kRanks; ++rank) table[2 * kRanks + rank] = arena_.Copy(empty_buffers);
    for (void**& workspace : workspaces_) {
      table.back() = arena_.Copy(std::vector<int>{0, 0, 0, kBufferBytes, 0});
      workspace = arena_.Copy(table);
    }
  }

  void Run(int rank, int64_t bytes) {
    Launch<Pattern::kAllReduce>(rank, {.size = static_cast<int>(bytes / 2),
                                       .hidden_dim = 2048,
                                       .allreduce_out = rig_.output(rank)});
  }

  void Run(int rank, const Norm& norm, const NormBuffers& buffers) {
    Launch<Pattern::kARResidualRMSNormDynamicFP8Quant>(
        rank, {.size = static_cast<int>(norm.rows * norm.width),
               .hidden_dim = norm.width,
               .residual_in = const_cast<void*>(buffers.residual),
               .residual_out = rig_.output(rank),
               .quant_out = buffers.normed,
               .scale_out = buffers.scales,
               .rms_gamma = const_cast<void*>(buffers.weight),
               .rms_eps = static_cast<float>(norm.eps)});
  }

 private:
  using Pattern = trt::AllReduceFusionPattern;

  template <Pattern kPattern>
  void Launch(int rank, trt::AllReduceFusionParams<__nv_bfloat16> params) {
    params.nranks = kRanks;
    params.rank = rank;
    params.workspace = workspaces_[rank];
    params.allreduce_in = rig_.input(rank);
    params.use_oneshot = true;
    params.stream = rig_.stream(rank);
    params.pattern = kPattern;
    Check(
        trt::allreduce_fusion_kernel_launcher<kPattern, __nv_bfloat16, kRanks, true>(params, false),
        "can't launch TensorRT-LLM's kernel");
  }

  Rig& rig_;
  Arena arena_;
  void** workspaces_[kRanks];
};

}  // namespace jaxreduce::gpu
