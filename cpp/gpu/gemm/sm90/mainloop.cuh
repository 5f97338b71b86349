// Loads a tile's operands step by step, and multiplies them.
#pragma once

#include "gpu/gemm/sm90/pipeline.cuh"
#include "gpu/gemm/sm90/wgmma.cuh"

namespace jaxreduce::gpu::sm90 {

// Tiles have up to kM x kN values. A tile with fewer of n takes a narrower instruction, down to
// kLeastN. With kInt8A, A is int8 and contiguous in m.
template <class Value, int kM, int kN, int kLeastN, Major kMajorA, Major kMajorB,
          bool kInt8A = false>
struct Mainloop {
  using A = std::conditional_t<kInt8A, Operand<Major::MN, 128, 1>, Operand<kMajorA, kWgmmaM>>;
  static constexpr int kBoxN = kMajorB == Major::MN ? (kN % 64 ? 32 : 64)
                               : kLeastN < kN       ? 32
                                                    : kN / 2;
  using B = Operand<kMajorB, kBoxN>;

  static constexpr bool kIsScaled = std::is_same_v<Value, E4M3>, kIsInterleaved = kInt8A;
  static constexpr int kParts = kM / (2 * kWgmmaM);  // each warp group has 64 rows of each
  using Sums = float[kParts][kN / 2];

  static constexpr int StageBytes(int most_n) { return A::BytesOf(kM) + B::BytesOf(most_n); }

  // For one thread. The blocks of a cluster take turns to load B's boxes for both.
  __device__ static void Load(const Tile& tile, Pipeline& pipeline) {
    const int m = tile.k.length ? tile.m.length : 0, n = tile.k.length ? tile.n.length : 0;
#pragma unroll 1
    for (int step = 0; step < Steps(tile); ++step, pipeline.Advance()) {
      pipeline.AwaitFree();
      if (step == 0) pipeline.tile() = tile;
      uint64_t* barrier = pipeline.Expect(A::BytesOf(m) + B::BytesOf(n));
      std::byte *a = pipeline.data(), *b = a + A::BytesOf(kM);
      const int k = tile.k.first + step * kStepK;
      JR_UNROLL for (int i = 0; i < kM; i += A::kLength) {
        if (i < m)
          tile.a.Load(A::box(), A::Corner(tile.m.first + i, k), a + A::BytesOf(i), barrier);
      }
      JR_UNROLL for (int pair = 0; pair < kN; pair += 2 * B::kLength) {
        const int i = pair + blockIdx.x % 2 * B::kLength;
        if (i >= n) break;
        tile.b.Multicast(B::box(), B::Corner(tile.n.first + i, k), b + B::BytesOf(i), barrier);
      }
    }
  }

  // For all threads that multiply. Sums outside the tile are left undefined.
  __device__ static void Multiply(const Tile& tile, Pipeline& pipeline, Sums& sums) {
    if (tile.k.length && ConsumerGroup() * kWgmmaM < tile.m.length) {
      return MultiplyAtLeast<kLeastN>(tile, pipeline, sums);
    }
    for (int step = 0; step < Steps(tile); ++step, pipeline.Advance()) {
      pipeline.AwaitFull();
      pipeline.Release(pipeline.stage());
    }
  }

 private:
  // Even a tile of zeros takes a stage, which tells the multiplying warps of it.
  __device__ static int Steps(const Tile& tile) { return max(tile.k.length - 1, 0) / kStepK + 1; }

  template <int kWidth>
  __device__ static void MultiplyAtLeast(const Tile& tile, Pipeline& pipeline, Sums& sums) {
    if constexpr (kWidth < kN) {
      if (tile.n.length > kWidth) return MultiplyAtLeast<kWidth + kLeastN>(tile, pipeline, sums);
    }
    // A narrow tile waits for the memory, so it gains most from releasing each stage at once.
    constexpr bool kStepsOverlap = !kInt8A && kWidth > kN - 96;
    const int group = ConsumerGroup();
    float own[kParts][kWidth / 2];  // ptxas serializes instructions of two widths on one array
#if __CUDACC_VER_MAJOR__ < 13       // its ptxas also serializes those on undefined sums
    JR_UNROLL for (auto& part : own) { JR_UNROLL for (float& sum : part) sum = 0; }
#endif
    int step = 0, previous = 0;
#pragma unroll 1
    do {
      pipeline.AwaitFull();
      IssueStep<kWidth>(pipeline.data(), group, step > 0, own);
      cute::warpgroup_wait<kStepsOverlap>();
      if (step > 0 || !kStepsOverlap) pipeline.Release(kStepsOverlap ? previous : pipeline.stage());
      previous = pipeline.stage();
      pipeline.Advance();
    } while (++step < Steps(tile));
    cute::warpgroup_wait<0>();
    Pin(own);
    if (kStepsOverlap) pipeline.Release(previous);
    JR_UNROLL for (int part = 0; part < kParts; ++part) {
      JR_UNROLL for (int i = 0; i < kWidth / 2; ++i) sums[part][i] = own[part][i];
    }
  }

  template <int kWidth>
  __device__ static void IssueStep(const std::byte* stage, int group, bool adds, auto& sums) {
    using Table = Instructions<kWidth, kInt8A ? Major::K : kMajorA, kMajorB>;
    uint32_t slices[4][4];
    if constexpr (kInt8A) LoadInt8<Value>(stage, A::box(), slices);
    Pin(sums);
    cute::warpgroup_arrive();
    JR_UNROLL for (int slice = 0; slice < 4; ++slice, adds = true) {
      const uint64_t b = B::Describe(stage + A::BytesOf(kM), slice);
      if constexpr (kInt8A) {
        const auto [a0, a1, a2, a3] = slices[slice];
        Issue<decltype(Table::InRegisters(Value{}))>(sums[0], adds, a0, a1, a2, a3, b);
      } else {
        JR_UNROLL for (int part = 0; part < kParts; ++part) {
          const uint64_t a = A::Describe(stage + (2 * part + group) * A::box().bytes(), slice);
          Issue<decltype(Table::For(Value{}))>(sums[part], adds, a, b);
        }
      }
    }
    cute::warpgroup_commit_batch();
  }

  // The compiler does not know that wgmma is asynchronous. This keeps its uses on their side.
  __device__ static void Pin(auto& sums) {
    JR_UNROLL for (auto& part : sums) {
      JR_UNROLL for (float& sum : part) cute::warpgroup_fence_operand(sum);
    }
  }
};

}  // namespace jaxreduce::gpu::sm90
