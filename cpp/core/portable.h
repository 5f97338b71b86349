// What lets a header serve both the host compiler and nvcc.
#pragma once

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

}  // namespace jaxreduce
