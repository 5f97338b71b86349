// What lets a header serve both the host compiler and nvcc.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JR_INLINE __host__ __device__ __forceinline__
#else
#define JR_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define JR_UNROLL _Pragma("unroll")
#else
#define JR_UNROLL
#endif

namespace jaxreduce {

template <class To, class From>
JR_INLINE To BitCast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

// (a & b) | c. With two constants, nvcc would make two instructions of it.
JR_INLINE uint32_t AndOr(uint32_t a, uint32_t b, uint32_t c) {
#ifdef __CUDA_ARCH__
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
#else
  return (a & b) | c;
#endif
}

}  // namespace jaxreduce
