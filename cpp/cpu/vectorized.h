#pragma once

#include <cstdint>  // defines __GLIBC__

// Compiles a function, with all that it calls, a second time for AVX2, and picks one when the
// library is loaded.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_THREAD__) && \
    !defined(__clang__)
#define JR_VECTORIZED __attribute__((target_clones("avx2", "default"), flatten))
#else
#define JR_VECTORIZED
#endif
