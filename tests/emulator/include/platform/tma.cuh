// Stands in for cpp/platform/tma.cuh. A copy has arrived when it returns.
#pragma once

#include <cstring>

#include "emulator/block.h"
#include "platform/tensor_map.h"

namespace jaxreduce::gpu {

// What the emulator's MakeTensorMap puts into one.
struct alignas(TensorMap) DescribedTensor {
  Stack stack;
  Box box;
  std::byte unused[sizeof(TensorMap) - sizeof(Stack) - sizeof(Box)];
};

template <class Contents>
Contents& DynamicSharedMemory() {
  alignas(1024) static thread_local std::byte memory[227 << 10];
  emulator::Declare({memory, sizeof(Contents)});
  return *reinterpret_cast<Contents*>(memory);
}

struct PhaseBarrier {
  void Count(int arrived, int more_bytes) {
    waiting -= arrived, bytes += more_bytes;
    if (waiting == 0 && bytes == 0) waiting = arrivals, ++phase;
  }

  int arrivals, waiting, bytes, phase;
};

inline void InitBarrier(PhaseBarrier& barrier, int arrivals) {
  barrier = {arrivals, arrivals, 0, 0};
}
inline void PublishBarriers() {}
inline void FinishReads() {}
inline void Arrive(PhaseBarrier& barrier) { barrier.Count(1, 0); }
inline void ExpectBytes(PhaseBarrier& barrier, int bytes) { barrier.Count(1, bytes); }

inline void AwaitPhase(PhaseBarrier& barrier, int phase) {
  while (barrier.phase % 2 == phase % 2) emulator::Yield();
}

inline void PrefetchTensorMap(const TensorMap&) {}

inline void CopyBox(void* target, const TensorMap& map, int column, int row, int layer,
                    PhaseBarrier& barrier, bool) {
  const auto [stack, box, unused] = BitCast<DescribedTensor>(map);
  const int64_t row_bytes = stack.columns * box.value_bytes, first = column * box.value_bytes;
  emulator::MaybeStall();
  std::memset(target, 0, box.bytes());
  for (int y = 0; y < box.rows && row + y < stack.rows; ++y) {
    const auto* source = static_cast<const std::byte*>(stack.data) +
                         (layer * stack.rows_between_layers + row + y) * row_bytes + first;
    for (int x = 0; x < box.row_bytes() && first + x < row_bytes; x += 16) {
      std::memcpy(static_cast<std::byte*>(target) + box.Offset(y, x), source + x, 16);
    }
  }
  barrier.Count(0, -box.bytes());
}

}  // namespace jaxreduce::gpu
