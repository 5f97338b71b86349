// Lets one header serve both the host compiler and the GPU compiler.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#define JR_INLINE __host__ __device__ __forceinline__
#define JR_TAKES_LAMBDA __device__ __forceinline__  // a host function can't call a kernel's lambda
#else
#define JR_INLINE inline __attribute__((always_inline))
#define JR_TAKES_LAMBDA JR_INLINE
#endif

#ifdef __CUDA_ARCH__
#define JR_ON_DEVICE
#define JR_UNROLL _Pragma("unroll")
#else
#define JR_UNROLL
#endif

namespace jaxreduce {

template <class To, class From>
JR_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof(To));
  return to;
}

// (a & b) | c. If b and c are constants, nvcc would use two instructions for it.
JR_INLINE uint32_t AndOr(uint32_t a, uint32_t b, uint32_t c) {
#ifdef JR_ON_DEVICE
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
#else
  return (a & b) | c;
#endif
}

#ifdef JR_ON_DEVICE
// The GPU's conversion instructions. They round to nearest even.
JR_INLINE uint16_t DeviceRoundBFloat16(float x) {
  return __bfloat16_as_ushort(__float2bfloat16_rn(x));
}
JR_INLINE uint16_t DeviceRoundFloat16(float x) { return __half_as_ushort(__float2half_rn(x)); }
JR_INLINE float DeviceWidenFloat16(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }

#if __CUDA_ARCH__ >= 890  // on earlier GPUs, CUDA converts through double
#define JR_HAS_FP8_CONVERSION
// This one also clips.
JR_INLINE uint32_t DeviceRoundE4M3Pair(float low, float high) {
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
}
#endif
#endif

}  // namespace jaxreduce
