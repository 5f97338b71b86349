// The sizes that the kernels assume of a GPU.
#pragma once

namespace jaxreduce::gpu {

inline constexpr int kVectorBytes = 16;   // the most that a thread moves with one instruction
inline constexpr int kLineBytes = 128;    // of the L2 cache
inline constexpr int kWarp = 32;          // threads
inline constexpr int kMaxThreads = 1024;  // in a block

}  // namespace jaxreduce::gpu
