#include "fused_sums.h"
#include "platform/intrinsics.cuh"
#include "rig.h"

namespace jaxreduce::gpu {
namespace {

__device__ inline int64_t FirstIndex() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline int64_t IndexStride() { return gridDim.x * blockDim.x; }

__device__ void CountError(Tally* tally, Data data, bool is_nan = false) {
  atomicAdd(is_nan ? &tally->nans : &tally->wrong, 1);
  DeviceAtomic<uint32_t>(tally->seed).store(data.seed, kRelaxed);
}

template <class Format>
__global__ void GenerateKernel(Data data, int rank, int64_t count, void* input) {
  for (int64_t i = FirstIndex(); i < count; i += IndexStride()) {
    static_cast<typename Format::Bits*>(input)[i] = Format::Round(data.At(rank, i));
  }
}

// Takes the place of a codec in a call that has none.
struct NoCodec {
  struct Block {
    static constexpr int kValues = 32;
  };
};

// The right values of the whole array from `first` on, before their rounding to the format.
template <class Format, class Codec>
__device__ void RightValues(const Collective& c, Data data, int ranks, int64_t first,
                            float (&values)[Codec::Block::kValues]) {
  auto input = [&](int rank, int64_t i) { return Format::Widen(Format::Round(data.At(rank, i))); };
  if constexpr (!std::is_same_v<Codec, NoCodec>) {
    if (c.operation == Operation::kAllGather) {
      const int64_t chunk = c.count / ranks;
      for (int i = 0; i < Codec::Block::kValues; ++i) {
        values[i] = input(first / chunk, first % chunk + i);
      }
      return DecodeBlock<Format>(Codec::Block::Encode(values), values);
    }
    BlockSum<typename Codec::Block> sum;
    for (int rank = 0; rank < ranks; ++rank) {
      for (int i = 0; i < Codec::Block::kValues; ++i) values[i] = input(rank, first + i);
      sum.Add(Codec::Block::Encode(values));
    }
    sum.template Take<Format>({}, values);
    if (c.operation == Operation::kAllReduce) {
      DecodeBlock<Format>(Codec::Block::Encode(values), values);
    }
  } else {
    const int64_t chunk = c.count / ranks;
    for (int i = 0; i < Codec::Block::kValues; ++i) {
      values[i] = kEmptySum;
      for (int rank = 0; rank < ranks; ++rank) values[i] += input(rank, first + i);
      if (c.operation == Operation::kAllGather) {
        values[i] = input((first + i) / chunk, (first + i) % chunk);
      }
      if (c.reduce_op == ReduceOp::kMean) values[i] /= ranks;
    }
  }
}

template <class Format, class Codec>
__global__ void CompareKernel(Collective c, Data data, int rank, int ranks, void* output,
                              Tally* tally) {
  constexpr int kValues = Codec::Block::kValues;
  const bool scatters = c.operation == Operation::kReduceScatter;
  const int64_t count = scatters ? c.count / ranks : c.count;
  for (int64_t at = FirstIndex() * kValues; at < count; at += IndexStride() * kValues) {
    float values[kValues];
    RightValues<Format, Codec>(c, data, ranks, (scatters ? rank * count : 0) + at, values);
    for (int i = 0; i < kValues && at + i < count; ++i) {
      auto& bits = static_cast<typename Format::Bits*>(output)[at + i];
      if (bits != Format::Round(values[i])) CountError(tally, data, isnan(Format::Widen(bits)));
      bits = Format::Round(999);
    }
  }
}

__global__ void GenerateWordsKernel(Data data, int rank, int64_t count, void* input) {
  for (int64_t i = FirstIndex(); i < count; i += IndexStride()) {
    static_cast<uint64_t*>(input)[i] = data.WordAt(rank, i);
  }
}

__global__ void CompareWordsKernel(Collective c, Data data, int rank, int ranks, void* output,
                                   Tally* tally) {
  const bool scatters = c.operation == Operation::kReduceScatter;
  const int64_t chunk = c.count / ranks, count = scatters ? chunk : c.count;
  for (int64_t at = FirstIndex(); at < count; at += IndexStride()) {
    uint64_t right = 0;
    for (int p = 0; p < ranks; ++p) right += data.WordAt(p, (scatters ? rank * chunk : 0) + at);
    if (c.operation == Operation::kAllGather) right = data.WordAt(at / chunk, at % chunk);
    uint64_t& word = static_cast<uint64_t*>(output)[at];
    if (word != right) CountError(tally, data);
    word = 999;
  }
}

__device__ float Rounded(RowType type, float value) {
  if (type == RowType::kFloat32) return value;
  return type == RowType::kFloat16 ? Float16::Widen(Float16::Round(value))
                                   : BFloat16::Widen(BFloat16::Round(value));
}

__device__ float ValueAt(const RowArray& array, int row, int column = 0) {
  const int at = row * array.row_stride + column;
  if (array.type != RowType::kFloat32) {
    const uint16_t bits = reinterpret_cast<const uint16_t*>(array.data)[at];
    return array.type == RowType::kFloat16 ? Float16::Widen(bits) : BFloat16::Widen(bits);
  }
  float sum = 0;
  for (int part = 0; part < array.parts; ++part) {
    sum += reinterpret_cast<const float*>(array.data)[part * array.part_stride + at];
  }
  return sum;
}

__global__ void CompareFusedKernel(FusedArrays a, Data data, int ranks, Tally* tally) {
  auto expect = [&](const RowArray& array, int row, int column, float right) {
    const float found = ValueAt(array, row, column);
    if (found != Rounded(array.type, right)) CountError(tally, data, isnan(found));
  };
  auto for_each = [&](int columns, auto visit) {
    for (int i = FirstIndex(); i < a.rows * columns; i += IndexStride()) {
      visit(i / columns, i % columns);
    }
  };
  for (const FusedArrays::Product& p : a.products) {
    for_each(p.columns, [&](int row, int column) {
      float sum = 0;
      for (int i = 0; i < p.k; ++i) sum += ValueAt(p.x, row, i) * p.weights[i * p.columns + column];
      expect(p.parts, row, column, sum);
    });
  }
  for_each(a.width, [&](int row, int column) {
    const float product = a.products[0].columns ? ValueAt(a.products[0].parts, row, column) : 0;
    float total = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      total += Rounded(a.total.type, product + data.At(rank, row * a.width + column));
    }
    expect(a.total, row, column, total);
    expect(a.shifted, row, column, ValueAt(a.total, row, column) - ValueAt(a.largest, row));
  });
  for_each(1, [&](int row, int) {
    float sum = 0, largest = 0;
    for (int column = 0; column < a.width; ++column) {
      const float total = ValueAt(a.total, row, column);
      sum += total, largest = fmaxf(largest, fabsf(total));
    }
    expect(a.row_sum, row, 0, sum);
    expect(a.largest, row, 0, largest);
  });
  for_each(a.activation.row_stride, [&](int row, int column) {
    expect(a.activation, row, column, -ValueAt(a.products[1].parts, row, column));
  });
}

}  // namespace

void Generate(Dtype dtype, Data data, int rank, int64_t count, void* input, Stream stream) {
  auto kernel = GenerateWordsKernel;
  if (dtype != Dtype::kInt64) {
    kernel = WithFormat(dtype, []<class Format>(Format) { return GenerateKernel<Format>; });
  }
  kernel<<<16, 256, 0, stream>>>(data, rank, count, input);
}

void Compare(const Collective& c, Data data, int rank, int ranks, void* output, Tally* tally,
             Stream stream) {
  auto of_floats = [&]<class Format>(Format) {
    if (c.compression == Compression::kNone || c.compression == Compression::kLossless) {
      return CompareKernel<Format, NoCodec>;
    }
    return WithCodec(c.compression,
                     []<class Codec>(Codec) { return CompareKernel<Format, Codec>; });
  };
  auto kernel = c.dtype == Dtype::kInt64 ? CompareWordsKernel : WithFormat(c.dtype, of_floats);
  kernel<<<16, 256, 0, stream>>>(c, data, rank, ranks, output, tally);
}

void Compare(const FusedArrays& arrays, Data data, int ranks, Tally* tally, Stream stream) {
  CompareFusedKernel<<<kEmulated ? 1 : 16, 256, 0, stream>>>(arrays, data, ranks, tally);
}

}  // namespace jaxreduce::gpu
