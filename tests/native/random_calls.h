// Calls of every operation, protocol and codec, whose results are checked on the GPU.
#pragma once

#include <algorithm>
#include <optional>
#include <random>

#include "rig.h"
#include "round_trips.h"

namespace jaxreduce::gpu {

inline void CheckedCall(Rig& rig, int rank, const Collective& collective, uint32_t seed) {
  rig.Fill(rank, collective, {seed});
  rig.Run(rank, collective, seed);
  rig.Verify(rank, collective, {seed});
}

inline bool CanBeLossless(Dtype dtype, const CommShape& shape) {
  return dtype != Dtype::kFloat16 &&
         shape.layout.simple_buffer_bytes / shape.ranks >= (kWarp + 1) * kLineBytes;
}

template <size_t kCount>
Method OneOf(const Method (&methods)[kCount], std::mt19937& random) {
  Method method = methods[random() % kCount];
  method.over_pcie = random() % 4 == 0;
  return method;
}

// Mostly small, so that there can be many.
inline Collective RandomCollective(std::mt19937& random, const CommShape& shape,
                                   int64_t max_bytes) {
  Collective c{static_cast<Dtype>(random() % 3), 0, OneOf(kChunkedMethods, random)};
  if (random() % 2) c.operation = static_cast<Operation>(random() % 3);
  if (!c.traits().is_chunked() && random() % 2) c.method = OneOf(kOneShots, random);
  if (random() % 4 == 0) {
    c.method = OneOf({kStaged}, random);
    const bool is_lossless = random() % 4 == 0 && CanBeLossless(c.dtype, shape);
    c.compression = is_lossless ? Compression::kLossless : kCodecs[random() % std::size(kCodecs)];
  } else if (random() % 4 == 0) {
    c.dtype = Dtype::kInt64;
    c.has_nan = false;
    // Its all-reduce has no low-latency kernel with two shots.
    if (!c.traits().is_chunked() && c.method.protocol == Protocol::kLowLatency) {
      c.method.algorithm = Algorithm::kOneShot;
    }
  }
  const int64_t step = GeometryOf(c).block_bytes * (c.traits().is_chunked() ? shape.ranks : 1);
  const int64_t most = max_bytes >> (random() % 16 ? 3 + random() % 14 : 0);
  c.count = (1 + random() % std::max<int64_t>(most / step, 1)) * step / SizeOf(c.dtype);
  c.in_place = !c.traits().is_chunked() && random() % 3 == 0;
  c.in_place = c.in_place && MakePlan(c, shape).CanBeInPlace(shape.ranks);
  return c;
}

// A collective, whose operand may first make a round trip through an exchange.
struct RandomCall {
  RandomCall(std::mt19937& random, const CommShape& shape, int64_t max_bytes)
      : collective(RandomCollective(random, shape, max_bytes)) {
    if (random() % 4 == 0 && collective.adds_in_float32())
      trip = kTrips[random() % std::size(kTrips)];
    // A combine turns -0 into +0, and only float16 operands have any.
    if (trip == Trip::kExperts && collective.dtype == Dtype::kFloat16) trip.reset();
    options = {.method = OneOf(kChunkedMethods, random), .dtype = collective.dtype};
    row_step = trip == Trip::kExperts || random() % 2 ? kVectorBytes : 2;
    if (random() % 2 && CanBeLossless(collective.dtype, shape)) {
      options.method = kStaged;
      options.compression = Compression::kLossless;
      row_step = GeometryOf(options.compression, options.dtype).block_bytes;
    }
  }

  void Run(Rig& rig, RoundTrips& trips, int rank, uint32_t seed) const {
    rig.Fill(rank, collective, {seed});
    if (trip) {
      const int64_t bytes = collective.operand_count(rig.ranks()) * SizeOf(collective.dtype);
      trips.Run(*trip, options, rank, rig.Operand(rank, collective), bytes, row_step);
    }
    rig.Run(rank, collective, seed);
    rig.Verify(rank, collective, {seed});
  }

  Collective collective;
  std::optional<Trip> trip;
  ExchangeOptions options;
  int row_step;
};

}  // namespace jaxreduce::gpu
