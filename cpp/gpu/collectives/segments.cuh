// How a combined call's kernel finds its arrays.
//
// Each array is divided into one chunk per rank, and those are padded to whole blocks. The kernel's
// chunk p is the arrays' chunks p, one after the other. An array's part of it is a segment. Padding
// is read as zeros, and is never written.
#pragma once

#include "gpu/collectives/arrays.h"
#include "gpu/collectives/tiles.cuh"
#include "gpu/protocol/vector.cuh"
#include "platform/launch.h"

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

using CombinedKernel = const Kernel<CombinedParams>*;
CombinedKernel FindCombinedDirectKernel(const Collective& collective, int ranks);
CombinedKernel FindCombinedPairwiseKernel(const Collective& collective);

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

// These two take a vector at any address, of which only the first `rest` bytes exist.
__device__ inline Vector LoadBytes(const std::byte* source, int64_t rest) {
  if (rest >= kVectorBytes && IsAligned(source)) return LoadOperand(source, 0);
  uint32_t words[4] = {};
  JR_UNROLL for (int b = 0; b < kVectorBytes; ++b) {
    if (b < rest) words[b / 4] |= static_cast<uint32_t>(source[b]) << b % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

__device__ inline void StoreBytes(std::byte* target, int64_t rest, Vector value) {
  if (rest >= kVectorBytes && IsAligned(target)) return StoreOperand(target, 0, value);
  const uint32_t words[] = {value.x, value.y, value.z, value.w};
  JR_UNROLL for (int b = 0; b < kVectorBytes; ++b) {
    if (b < rest) target[b] = static_cast<std::byte>(words[b / 4] >> b % 4 * 8);
  }
}

// The same as calls, for a kernel that would otherwise hold a copy for each rank.
inline __device__ __noinline__ Vector LoadPart(const std::byte* source, int64_t rest) {
  return LoadBytes(source, rest);
}

inline __device__ __noinline__ void StorePart(std::byte* target, int64_t rest, Vector value) {
  StoreBytes(target, rest, value);
}

// These two take any vector, at the price of a search.
inline __device__ __noinline__ Vector LoadAnywhere(const CombinedParams& params, int p,
                                                   int64_t vector) {
  const Place place = Locate(params, p, vector);
  return place.rest > 0 ? LoadBytes(place.segment->input + place.offset, place.rest) : Vector{};
}

inline __device__ __noinline__ void StoreAnywhere(const CombinedParams& params, int p,
                                                  int64_t vector, Vector value) {
  const Place place = Locate(params, p, vector);
  if (place.rest > 0) StoreBytes(place.segment->output + place.offset, place.rest, value);
}

template <class Wire>
inline constexpr int kUnitVectors = sizeof(typename Wire::Unit) / sizeof(Vector);

// One tile of every chunk, with the members of OneArray. This kind is searched for only once, and
// is true if the tile lies within one array and is aligned there. Most tiles of large arrays do.
template <class Wire>
class TileInArray {
 public:
  using Unit = typename Wire::Unit;

  __device__ TileInArray(const CombinedParams& params, const Tile& tile)
      : rank_(params.common.comm.rank) {
    const int last_rank = params.common.comm.ranks - 1;
    const Place last = Locate(params, last_rank, tile.begin() * kUnitVectors<Wire>);
    const int64_t offset = last.offset - last_rank * last.stride;
    input_ = last.segment->input + offset;
    output_ = last.segment->output + offset;
    stride_ = last.stride;
    fits_ = IsAligned(input_) && IsAligned(output_) && stride_ % kVectorBytes == 0 &&
            last.rest >= int64_t{tile.size()} * int64_t{sizeof(Unit)};
  }

  __device__ explicit operator bool() const { return fits_; }

  __device__ Unit Load(int p, uint32_t i) const { return Wire::Load(input_ + p * stride_, i); }

  __device__ void Store(int p, uint32_t i, int lanes, const Unit& unit) const {
    Wire::Store(output_ + p * stride_, i, lanes, unit);
  }

  __device__ Unit LoadOwnOr(bool own, const void* slot, uint32_t i) const {
    return LoadSlot(own ? input_ + rank_ * stride_ : slot, i);
  }

 private:
  int rank_;
  const std::byte* input_;
  std::byte* output_;
  int64_t stride_;
  bool fits_;
};

// The same for any tile. It searches for each vector.
template <class Wire>
class TileAnywhere {
 public:
  using Unit = typename Wire::Unit;

  __device__ TileAnywhere(const CombinedParams& params, const Tile& tile)
      : params_(params), first_(tile.begin()) {}

  __device__ Unit Load(int p, uint32_t i) const {
    return Wire::Load(Chunk{params_, p}, first_ + i);
  }

  __device__ void Store(int p, uint32_t i, int lanes, const Unit& unit) const {
    Wire::Store(Chunk{params_, p}, first_ + i, lanes, unit);
  }

  __device__ Unit LoadOwnOr(bool own, const void* slot, uint32_t i) const {
    return own ? Load(params_.common.comm.rank, i) : LoadSlot(slot, i);
  }

 private:
  struct Chunk {
    const CombinedParams& params;
    int p;

    friend __device__ Vector LoadOperand(Chunk chunk, int64_t vector) {
      return LoadAnywhere(chunk.params, chunk.p, vector);
    }
    friend __device__ void StoreOperand(Chunk chunk, int64_t vector, Vector value) {
      StoreAnywhere(chunk.params, chunk.p, vector, value);
    }
  };

  const CombinedParams& params_;
  const int64_t first_;  // the tile's first unit
};

// Chooses between the two at each access. A codec's kernel is too long to compile once for each.
template <class Wire>
class TileOfEitherKind {
 public:
  using Unit = typename Wire::Unit;

  __device__ TileOfEitherKind(const CombinedParams& params, const Tile& tile)
      : regular_(params, tile), any_(params, tile) {}

  __device__ Unit Load(int p, uint32_t i) const {
    return regular_ ? regular_.Load(p, i) : any_.Load(p, i);
  }

  __device__ void Store(int p, uint32_t i, int lanes, const Unit& unit) const {
    regular_ ? regular_.Store(p, i, lanes, unit) : any_.Store(p, i, lanes, unit);
  }

 private:
  const TileInArray<Wire> regular_;
  const TileAnywhere<Wire> any_;
};

}  // namespace jaxreduce::gpu
