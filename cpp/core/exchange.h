// The calls that send different data to each peer, as one rank sees them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/collective.h"
#include "platform/portable.h"

namespace jaxreduce {

// With compression, every value is encoded and decoded, also one that stays on its rank. Each chunk
// or row then has to be a whole number of blocks.
struct ExchangeOptions {
  Method method = {};
  Compression compression = Compression::kNone;
  Dtype dtype = Dtype::kByte;
  bool has_nan = true;  // as in Collective
};

// An all-to-all or a permutation. All ranks' chunks have one size.
struct DenseExchange {
  ExchangeOptions options;
  int64_t bytes;                              // of a chunk
  int fan_out;                                // the most peers that any rank sends to
  const std::byte* outgoing[kMaxRanks] = {};  // null for a rank that gets nothing
  std::byte* incoming[kMaxRanks] = {};        // null for a rank that sends nothing
  std::byte* blank = nullptr;                 // a result that no rank sends, and that becomes zeros

  static DenseExchange AllToAll(ExchangeOptions options, int64_t chunk_bytes, int ranks,
                                const void* input, void* output) {
    DenseExchange call{options, chunk_bytes, ranks - 1};
    for (int p = 0; p < ranks; ++p) {
      call.outgoing[p] = static_cast<const std::byte*>(input) + p * chunk_bytes;
      call.incoming[p] = static_cast<std::byte*>(output) + p * chunk_bytes;
    }
    return call;
  }

  // Rank r gets the array of rank sources[r], or zeros if that is negative.
  static DenseExchange Permutation(ExchangeOptions options, int64_t bytes,
                                   std::span<const int32_t> sources, int rank, const void* input,
                                   void* output) {
    DenseExchange call{options, bytes, 1};
    for (size_t p = 0; p < sources.size(); ++p) {
      if (sources[p] == rank) call.outgoing[p] = static_cast<const std::byte*>(input);
    }
    (sources[rank] < 0 ? call.blank : call.incoming[sources[rank]]) =
        static_cast<std::byte*>(output);
    return call;
  }
};

// An array of int32 or int64.
struct Indices {
  const void* data;
  bool is_wide;

  JR_INLINE int64_t operator[](int64_t i) const {
    return is_wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

// The tables count rows, and have `slices` entries for each rank in turn. A sender says where its
// slices go. Rows of the output that no slice reaches keep their values.
struct RaggedExchange {
  ExchangeOptions options;
  int64_t row_bytes;
  int32_t input_rows, output_rows;
  int slices;
  const std::byte* input;
  std::byte* output;
  Indices input_offsets, send_sizes, output_offsets, recv_sizes;

  // The offsets of an empty slice mean nothing.
  JR_INLINE bool IsInRange(int64_t entry) const {
    const int64_t size = send_sizes[entry], from = input_offsets[entry], to = output_offsets[entry];
    return size == 0 || (size > 0 && from >= 0 && from <= input_rows - size && to >= 0 &&
                         to <= output_rows - size);
  }
};

}  // namespace jaxreduce
