// How a combined call's kernel finds its arrays.
//
// Each array is divided into one chunk per rank, and those are padded to whole units. The kernel's
// chunk p is the arrays' chunks p, one after the other. An array's part of it is a segment. Padding
// is read as zeros, and is never written.
#pragma once

#include "gpu/collectives/combined.h"
#include "gpu/collectives/tiles.cuh"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu {

struct Segment {
  const std::byte* input;
  std::byte* output;
  int64_t bytes;  // of a chunk in a scatter or gather; of the whole array in an all-reduce
  int64_t end;    // in vectors, from the start of the kernel's chunk
};

struct CombinedParams {
  KernelParams common;
  bool is_chunked;
  int count;
  Segment segments[kArraysPerLaunch];
};
static_assert(sizeof(CombinedParams) <= 4096);

// Where a vector of the kernel's chunk p lies in its array.
struct Place {
  const Segment* segment;
  int64_t stride;  // bytes from one of the array's chunks to the next
  int64_t offset;  // in the array, in bytes
  int64_t rest;    // the bytes from there to the padding; not positive within it
};

__device__ inline Place Locate(const CombinedParams& params, int p, int64_t vector) {
  int first = 0;
  for (int last = params.count - 1; first < last;) {
    const int middle = (first + last) / 2;
    if (vector < params.segments[middle].end) {
      last = middle;
    } else {
      first = middle + 1;
    }
  }
  const Segment& segment = params.segments[first];
  const int64_t begin = first ? params.segments[first - 1].end : 0;
  const int64_t stride = params.is_chunked ? segment.bytes : (segment.end - begin) * kVectorBytes;
  const int64_t within = (vector - begin) * kVectorBytes, offset = p * stride + within;
  const int64_t in_chunk = stride - within;
  return {&segment, stride, offset,
          params.is_chunked ? in_chunk : min(in_chunk, segment.bytes - offset)};
}

__device__ inline bool IsAligned(const std::byte* address) {
  return reinterpret_cast<uintptr_t>(address) % kVectorBytes == 0;
}

// These two take any vector, at the price of a search.
inline __device__ __noinline__ Vector LoadAnywhere(const CombinedParams& params, int p,
                                                   int64_t vector) {
  const Place place = Locate(params, p, vector);
  if (place.rest <= 0) return {};
  const std::byte* source = place.segment->input + place.offset;
  if (place.rest >= kVectorBytes && IsAligned(source)) return LoadOperand(source, 0);
  uint32_t words[4] = {};
  JR_UNROLL for (int b = 0; b < kVectorBytes; ++b) {
    if (b < place.rest) words[b / 4] |= static_cast<uint32_t>(source[b]) << b % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

inline __device__ __noinline__ void StoreAnywhere(const CombinedParams& params, int p,
                                                  int64_t vector, Vector value) {
  const Place place = Locate(params, p, vector);
  if (place.rest <= 0) return;
  std::byte* target = place.segment->output + place.offset;
  if (place.rest >= kVectorBytes && IsAligned(target)) return StoreOperand(target, 0, value);
  const uint32_t words[] = {value.x, value.y, value.z, value.w};
  JR_UNROLL for (int b = 0; b < kVectorBytes; ++b) {
    if (b < place.rest) target[b] = static_cast<std::byte>(words[b / 4] >> b % 4 * 8);
  }
}

// One tile of every chunk, with the members of OneArray. Most tiles lie within one large array, and
// are searched for only once.
template <class Wire>
class ManyArrays {
 public:
  using Unit = typename Wire::Unit;
  static constexpr int kUnitVectors = sizeof(Unit) / sizeof(Vector);

  __device__ ManyArrays(const CombinedParams& params, const Tile& tile)
      : params_(params), first_(tile.begin() * kUnitVectors) {
    const int last_rank = params.common.comm.ranks - 1;
    const Place last = Locate(params, last_rank, first_);
    const int64_t offset = last.offset - last_rank * last.stride;
    input_ = last.segment->input + offset;
    output_ = last.segment->output + offset;
    const bool aligned = IsAligned(input_) && IsAligned(output_) && last.stride % kVectorBytes == 0;
    const bool whole = last.rest >= int64_t{tile.size()} * kUnitVectors * kVectorBytes;
    stride_ = aligned && whole ? last.stride : kIrregular;
  }

  __device__ Unit Load(int p, uint32_t i) const { return Wire::Load(Chunk{*this, p}, i); }

  __device__ void Store(int p, uint32_t i, int lanes, const Unit& unit) const {
    Wire::Store(Chunk{*this, p}, i, lanes, unit);
  }

  __device__ Unit LoadOwnOr(bool own, const void* slot, uint32_t i) const {
    const int rank = params_.common.comm.rank;
    if (own && stride_ == kIrregular) return LoadAnywhere(params_, rank, first_ + i);
    return LoadSlot(own ? input_ + rank * stride_ : slot, i);
  }

 private:
  static constexpr int64_t kIrregular = 0;

  struct Chunk {
    const ManyArrays& tile;
    int p;

    __device__ Vector Load(int64_t vector) const {
      if (tile.stride_ == kIrregular) return LoadAnywhere(tile.params_, p, tile.first_ + vector);
      return gpu::LoadOperand(tile.input_ + p * tile.stride_, vector);
    }

    __device__ void Store(int64_t vector, Vector value) const {
      if (tile.stride_ == kIrregular)
        return StoreAnywhere(tile.params_, p, tile.first_ + vector, value);
      gpu::StoreOperand(tile.output_ + p * tile.stride_, vector, value);
    }

    friend __device__ Vector LoadOperand(Chunk chunk, int64_t vector) { return chunk.Load(vector); }
    friend __device__ void StoreOperand(Chunk chunk, int64_t vector, Vector value) {
      chunk.Store(vector, value);
    }
  };

  const CombinedParams& params_;
  const int64_t first_;  // the tile's first vector
  const std::byte* input_;
  std::byte* output_;
  int64_t stride_;
};

}  // namespace jaxreduce::gpu
