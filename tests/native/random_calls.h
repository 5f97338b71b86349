// Calls of every operation, protocol and codec, whose results are checked on the GPU.
#pragma once

#include <algorithm>
#include <random>

#include "rig.h"

namespace jaxreduce::gpu {

inline void CheckedCall(Rig& rig, int rank, const Collective& collective, uint32_t seed) {
  rig.Fill(rank, collective, {seed});
  rig.Run(rank, collective, seed);
  rig.Verify(rank, collective, {seed});
}

// Mostly small, so that there can be many.
inline Collective RandomCollective(std::mt19937& random, const CommShape& shape,
                                   int64_t max_bytes) {
  Collective c{static_cast<Dtype>(random() % 3), 0, static_cast<Algorithm>(random() % 5)};
  if (random() % 2) c.operation = static_cast<Operation>(random() % 3);
  if (c.operation != Operation::kAllGather && random() % 4 == 0) {
    c.compression = kCodecs[random() % std::size(kCodecs)];
  }
  const int64_t step = GeometryOf(c).unit_bytes * (c.traits().is_chunked() ? shape.ranks : 1);
  const int64_t most = max_bytes >> (random() % 16 ? 3 + random() % 14 : 0);
  c.count = (1 + random() % std::max<int64_t>(most / step, 1)) * step / SizeOf(c.dtype);
  c.in_place = !c.traits().is_chunked() && random() % 3 == 0;
  c.in_place = c.in_place && MakePlan(c, shape).CanBeInPlace(shape.ranks);
  return c;
}

}  // namespace jaxreduce::gpu
