// The tensor cores' instruction, for any width that is a multiple of 32, and its operands.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
// This one needs the header above.
#include <cute/arch/mma_sm90_gmma_ext.hpp>
#include <utility>

#include "core/dtype.h"
#include "gpu/gemm/int8.cuh"
#include "gpu/gemm/sm90/tile.cuh"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu::sm90 {

namespace gmma = cute::SM90::GMMA;
using gmma::Major;  // which dimension of an operand is contiguous

struct E4M3 {};  // a pair of these counts as one value, so the geometry is that of 16-bit values

template <int kWidth, Major kA, Major kB>
struct Instructions;

#define JR_INSTRUCTIONS(n)                                                             \
  template <Major kA, Major kB>                                                        \
  struct Instructions<n, kA, kB> {                                                     \
    static auto For(E4M3) -> gmma::MMA_64x##n##x32_F32E4M3E4M3_SS_TN<>;                \
    static auto For(Float16) -> gmma::MMA_64x##n##x16_F32F16F16_SS<kA, kB>;            \
    static auto For(BFloat16) -> gmma::MMA_64x##n##x16_F32BF16BF16_SS<kA, kB>;         \
    static auto InRegisters(Float16) -> gmma::MMA_64x##n##x16_F32F16F16_RS<kA, kB>;    \
    static auto InRegisters(BFloat16) -> gmma::MMA_64x##n##x16_F32BF16BF16_RS<kA, kB>; \
  };
JR_INSTRUCTIONS(32)
JR_INSTRUCTIONS(64)
JR_INSTRUCTIONS(96)
JR_INSTRUCTIONS(128)
JR_INSTRUCTIONS(160)
JR_INSTRUCTIONS(192)
JR_INSTRUCTIONS(224)
JR_INSTRUCTIONS(256)
#undef JR_INSTRUCTIONS

// Starts to add a product to a thread's first sums, or to replace them with it.
template <class Instruction, class... Operands>
__device__ void Issue(float* sums, bool adds, const Operands&... operands) {
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    Instruction::fma(operands..., sums[kIndex]..., gmma::ScaleOut{adds});
  }(std::make_index_sequence<std::extent_v<typename Instruction::CRegisters>>{});
}

// A step's values of one operand, as boxes in shared memory that follow each other along m or n.
template <Major kMajor, int kBoxLength, int kValueBytes = 2>
struct Operand {
  static constexpr int kLength = kBoxLength;
  static constexpr Major kContiguous = kMajor;

  static constexpr Box box() {
    return kMajor == Major::K ? Box{kLength, kStepK, kValueBytes}
                              : Box{kStepK, kLength, kValueBytes};
  }

  static constexpr int BytesOf(int length) {
    return (length + kLength - 1) / kLength * box().bytes();
  }

  __device__ static int2 Corner(int mn, int k) {
    return kMajor == Major::K ? int2{k, mn} : int2{mn, k};
  }

  // For the instruction that takes the `slice`-th 16 values of k.
  __device__ static uint64_t Describe(const std::byte* boxes, int slice) {
    constexpr int kRowBytes = box().row_bytes();
    cute::GmmaDescriptor descriptor;
    descriptor.bitfield.layout_type_ =
        static_cast<uint8_t>(kRowBytes == 128 ? gmma::LayoutType::B128 : gmma::LayoutType::B64);
    descriptor.bitfield.stride_byte_offset_ = 8 * kRowBytes / 16;
    descriptor.bitfield.leading_byte_offset_ = kMajor == Major::K ? 1 : box().bytes() / 16;
    const uint32_t address = cute::cast_smem_ptr_to_uint(boxes) & 0x3ffff;
    return descriptor.desc_ + address / 16 + slice * (kMajor == Major::K ? 2 : kRowBytes);
  }
};

// A warp group's 64 values of m in a box of int8, as the registers of a step's four instructions.
// The transposing load moves pairs of bytes, so the rows of C come out interleaved.
template <class Format>
__device__ void LoadInt8(const std::byte* values, Box box, uint32_t (&slices)[4][4]) {
  const int lane = threadIdx.x % 32, byte = (threadIdx.x - kWarpGroup) / 32 * 16;
  JR_UNROLL for (int half = 0; half < 2; ++half) {
    uint32_t words[4];
    cute::SM75_U16x8_LDSM_T::copy(
        *reinterpret_cast<const cute::uint128_t*>(values + box.Offset(half * 32 + lane, byte)),
        words[0], words[1], words[2], words[3]);
    JR_UNROLL for (int i = 0; i < 8; ++i) {
      slices[2 * half + i / 4][i % 4] = WidenInt8Pair<Format>(words[i / 2] >> i % 2 * 8);
    }
  }
}

}  // namespace jaxreduce::gpu::sm90
