// Finds the group that an item of a schedule belongs to. The groups' sizes are in device memory.
#pragma once

#include "gpu/gemm/sm90/tile.cuh"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu::sm90 {

// For the loading warp. It holds 32 groups at a time, one in each lane, and only moves forward.
// After the given groups comes one with all the remaining rows.
class Groups {
 public:
  struct Found {
    int group;  // beyond the given ones and that last one if there is no such item
    Span rows;
    int item;  // within the group
  };

  __device__ Groups(const int32_t* sizes, int count, int rows)
      : sizes_(sizes), count_(count), rows_(rows) {
    for (int i = threadIdx.x * 32; i < count; i += blockDim.x * 32) Prefetch(sizes + i);
  }

  // `items_of` gives a group's number of items, from its index and its number of rows.
  template <class ItemsOf>
  __device__ Found Find(int item, ItemsOf items_of) {
    uint32_t later;
    while (!(later = WarpVotes(item < items_.end))) {
      if (count_ - first_ < 32) return {count_ + 1};
      first_ += 32;
      const int group = first_ + threadIdx.x % 32;
      const int size = group < count_ ? max(__ldg(sizes_ + group), 0) : rows_;
      held_.Append(min(size, rows_), rows_);
      items_.Append(items_of(group, held_.end - held_.begin), INT32_MAX);
    }
    const int lane = __ffs(later) - 1, begin = __shfl_sync(~0u, held_.begin, lane);
    return {first_ + lane,
            {begin, __shfl_sync(~0u, held_.end, lane) - begin},
            item - __shfl_sync(~0u, items_.begin, lane)};
  }

 private:
  // The lanes' ranges follow each other.
  struct Range {
    // Moves on to the next 32. None ends after `limit`.
    __device__ void Append(uint32_t length, uint32_t limit) {
      const int lane = threadIdx.x % 32, start = __shfl_sync(~0u, end, 31);
      JR_UNROLL for (int distance = 1; distance < 32; distance *= 2) {
        const uint32_t before = __shfl_up_sync(~0u, length, distance);
        if (lane >= distance) length = min(length + before, limit);
      }
      end = min(start + length, limit);
      begin = __shfl_up_sync(~0u, end, 1);
      if (lane == 0) begin = start;
    }

    int begin = 0, end = 0;
  };

  const int32_t* const sizes_;
  const int count_, rows_;
  int first_ = -32;
  Range held_, items_;  // of rows, and of items
};

}  // namespace jaxreduce::gpu::sm90
