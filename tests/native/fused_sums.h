// Fused sums of small integers. Those add up exactly in any order, so the GPU checks every bit.
#pragma once

#include <algorithm>
#include <optional>
#include <random>
#include <vector>

#include "gpu/fused/fused_sum.h"
#include "rig.h"
#include "runner.h"

namespace jaxreduce::gpu {

// What a call has read and written. Each step is checked against the results of the one before it.
struct FusedArrays {
  struct Product {
    RowArray x, parts;
    const int8_t* weights;
    int k, columns;
  };

  int rows, width;
  Product products[3];  // one before the sum and two after it; those left out have no columns
  RowArray total, largest, row_sum, shifted, activation;
};

// Enqueues a kernel that adds a rank's errors to `tally`. It is in rig.cu.
void Compare(const FusedArrays& arrays, Data data, int ranks, Tally* tally, Stream stream);

//   total      = the sum over the ranks of x @ weights + input, where only the input differs
//   shifted    = total - its row's largest magnitude, with the row's sum beside it
//   activation = -(shifted @ two arrays of weights)
struct FusedForm {
  static constexpr int kMaxValues = 1 << (kEmulated ? 15 : 18);  // of an array or a layer

  int rows, width;
  int depth = 0;        // of the matmul before the sum, if there is one
  int columns[2] = {};  // of those after it
  bool activates = false, prefetches = false, has_int8 = false, sums_float32 = false;
  Dtype half = Dtype::kBFloat16;
  Method method = kSmall;
  int splits = 1;
  std::optional<int> layer;  // a place in FusedSums::kLayers, if the weights are stacks of two

  // Mostly small, so that there can be many. No length exceeds `longest`.
  static FusedForm Random(std::mt19937& random, const CommShape& shape, int longest = 4096) {
    auto up_to = [&](int most) -> int { return 1 + random() % std::max(most >> random() % 6, 1); };
    auto length = [&] { return 8 * up_to(longest / 8); };
    auto coin = [&] { return random() % 2 == 0; };
    for (;;) {
      FusedForm form{0, length(), coin() ? length() : 0};
      for (int i = random() % 3; i > 0; --i) form.columns[i - 1] = length();
      form.rows = up_to(form.depth || form.n() ? kMaxSkinnyRows : longest / 8);
      form.activates = form.n() && coin();
      form.prefetches = coin(), form.has_int8 = coin(), form.sums_float32 = random() % 4 == 0;
      if (coin()) form.half = Dtype::kFloat16;
      if (coin()) form.method = kOneShots[0];
      if (coin()) form.layer = random() % 4;
      form.splits = 1 + random() % 3;
      if (form.Fits(shape)) return form;
    }
  }

  bool Fits(const CommShape& shape) const {
    const int row_vectors = width * SizeOf(collective().dtype) / kVectorBytes;
    const int chunks = method.algorithm == Algorithm::kOneShot ? 1 : shape.ranks;
    const auto plan = MakeFusedPlan(collective(), rows, row_vectors, shape);
    const int multiplied[] = {depth ? width : 0, columns[0], columns[1]};
    return !(has_int8 && std::ranges::any_of(multiplied, [](int n) { return n % 16; })) &&
           splits <= CeilDiv(std::min(depth ? depth : width, width), kSkinnyDepth) &&
           splits * rows * std::max({width, depth, n()}) <= kMaxValues &&
           width * std::max(depth, n()) <= kMaxValues && plan &&
           CeilDiv(plan->rows * row_vectors, chunks) <= kMaxRowThreads;
  }

  int n() const { return columns[0] + columns[1]; }
  Collective collective() const {
    return {sums_float32 ? Dtype::kFloat32 : half, rows * width, method};
  }

  // How many of a rank's values depend on its peers.
  uint64_t Results() const { return rows * (2 * width + 2 + n() * (1 + activates)); }
};

// Every array ends where its allocation does, so that an overrun leaves the allocation.
class FusedSums {
 public:
  static constexpr int32_t kLayers[] = {INT32_MIN, 0, 1, INT32_MAX};

  explicit FusedSums(Rig& rig) : rig_(rig), layers_(OnGpu(kLayers, sizeof(kLayers))) {
    static const Pools pools;
    int8_ = OnGpu(pools.int8, sizeof(pools.int8));
    float16_ = OnGpu(pools.float16, sizeof(pools.float16));
    bfloat16_ = OnGpu(pools.bfloat16, sizeof(pools.bfloat16));
    for (int i = 0; i < rig.ranks() * kBuffers; ++i) {
      buffers_.push_back(Allocate(kBufferBytes, Placement::kDevice, "a buffer"));
    }
  }

  // Enqueues the operands' values, the call and its check on the rank's stream.
  void Run(int rank, const FusedForm& form, uint32_t seed) const {
    Expect(form.Fits(rig_.shape()), "a fused sum that fits");
    const int rows = form.rows, width = form.width, n = form.n();
    const Data data{seed, /*integers=*/true};
    const Stream stream = rig_.stream(rank);
    auto array = [&, next = rank * kBuffers](Dtype dtype, int length, int parts = 1) mutable {
      std::byte* end = buffers_[next++].get() + kBufferBytes;
      return RowArray{.data = end - parts * rows * length * SizeOf(dtype),
                      .type = static_cast<RowType>(dtype),
                      .parts = parts,
                      .part_stride = rows * length,
                      .row_stride = length};
    };
    FusedSum call{form.collective()};
    const Dtype dtype = call.collective.dtype, wide = Dtype::kFloat32;
    FusedArrays arrays{.rows = rows,
                       .width = width,
                       .total = array(dtype, width),
                       .largest = array(wide, 1),
                       .row_sum = array(wide, 1),
                       .shifted = array(form.half, width)};
    const RowArray input = array(dtype, width);
    Generate(dtype, data, rank, rows * width, input.data, stream);

    using enum RowOperation;
    RowProgram& sum = call.sum.program = {rows, width};
    sum.sum_type = input.type;
    Writer code{sum};
    code({.operation = load, .array = code.Number(input)});
    if (form.depth) {
      const RowArray x = array(form.half, form.depth), parts = array(wide, width, form.splits);
      Generate(form.half, {~seed, /*integers=*/true}, 0, rows * form.depth, x.data, stream);
      call.before = Matmul(form, x, {width}, parts, arrays.products);
      code({.operation = keep});
      code({.operation = load, .array = code.Number(parts)});
      code({.operation = add, .array = kTheKept});
    }
    code({.operation = store, .array = kTheSum});
    sum.length_before_sum = sum.length;
    code({.operation = load, .array = kTheSum});
    code({.operation = store, .array = code.Number(arrays.total)});
    code({.operation = row_sum, .target = 1});
    code({.operation = store, .target = 1, .left = 1, .array = code.Number(arrays.row_sum)});
    code({.operation = largest_magnitude, .target = kRowScalars - 1});
    code({.operation = convert, .target = 2, .left = kRowScalars - 1});
    code({.operation = store, .target = 2, .left = 2, .array = code.Number(arrays.largest)});
    code({.operation = subtract, .right = 2});
    code({.operation = store, .array = code.Number(arrays.shifted)});

    if (n) {
      const RowArray parts = array(wide, n, form.splits);
      call.after = Matmul(form, arrays.shifted, form.columns, parts, arrays.products + 1);
    }
    if (form.activates) {
      Writer activation{call.activation.emplace(RowStep{{rows, n}}).program};
      activation({.operation = load, .array = activation.Number(arrays.products[1].parts)});
      activation({.operation = multiply, .right = kMinusOne});
      activation({.operation = store,
                  .array = activation.Number(arrays.activation = array(form.half, n))});
    }
    if (form.prefetches) {
      call.sum.upcoming[0] = WeightsOf(form, width * form.columns[0]);
      call.sum.upcoming[1] = WeightsOf(form, FusedForm::kMaxValues / 2);
      if (call.activation) call.activation->upcoming[0] = call.sum.upcoming[1];
    }
    LaunchFusedSum(call, 0, rig_.shape(), rig_.comm().DeviceCommOf(rank, seed, rig_.timeout),
                   stream);
    Compare(arrays, data, rig_.ranks(), rig_.tally(), stream);
  }

 private:
  static constexpr int kBuffers = 9, kBufferBytes = 4 * FusedForm::kMaxValues;  // of a rank
  static constexpr int kPoolValues = 2 * FusedForm::kMaxValues;

  // The same weights of -1, 0 and 1 in each type. A matmul takes the last ones.
  struct Pools {
    Pools() {
      for (int i = 0; i < kPoolValues; ++i) {
        int8[i] = static_cast<int>(Data{0, /*integers=*/true}.At(0, i)) % 2;
        float16[i] = Float16::Round(int8[i]), bfloat16[i] = BFloat16::Round(int8[i]);
      }
    }

    int8_t int8[kPoolValues];
    uint16_t float16[kPoolValues], bfloat16[kPoolValues];
  };

  static Memory OnGpu(const void* values, size_t bytes) {
    Memory memory = Allocate(bytes, Placement::kDevice, "weights");
    Copy(memory.get(), values, bytes);
    return memory;
  }

  static constexpr int8_t kMinusOne = 3;  // the scalar 0 is 1

  struct Writer {
    void operator()(RowInstruction instruction) {
      program.scalars[0] = 1, program.scalars[kMinusOne] = -1;
      program.code[program.length++] = instruction;
    }

    int8_t Number(RowArray array) {
      program.arrays[arrays] = array;
      return arrays++;
    }

    RowProgram& program;
    int8_t arrays = 0;
  };

  Weights WeightsOf(const FusedForm& form, int values) const {
    const Memory& pool = form.has_int8                  ? int8_
                         : form.half == Dtype::kFloat16 ? float16_
                                                        : bfloat16_;
    const int size = form.has_int8 ? 1 : 2, layers = form.layer ? 2 : 1;
    const auto* indices = reinterpret_cast<const int32_t*>(layers_.get());
    return {pool.get() + (kPoolValues - layers * values) * size, values * size, layers,
            form.layer ? indices + *form.layer : nullptr};
  }

  // It also describes each of its terms in `products`.
  SkinnyMatmul Matmul(const FusedForm& form, RowArray x, const int (&columns)[2], RowArray parts,
                      FusedArrays::Product* products) const {
    const int k = x.row_stride;
    SkinnyMatmul matmul{form.half, form.has_int8, form.rows, k, parts.row_stride, form.splits};
    matmul.parts = reinterpret_cast<float*>(parts.data);
    const int from_end = form.layer && kLayers[*form.layer] < 1 ? 2 : 1;
    const auto* end = reinterpret_cast<const int8_t*>(int8_.get()) + kPoolValues;
    for (int i = 0; i < 2 && columns[i]; ++i) {
      matmul.terms[i] = {x.data, WeightsOf(form, k * columns[i]), columns[i]};
      products[i] = {x, parts, end - from_end * k * columns[i], k, columns[i]};
      parts.data += columns[i] * sizeof(float);
    }
    return matmul;
  }

  Rig& rig_;
  Memory layers_, int8_, float16_, bfloat16_;
  std::vector<Memory> buffers_;
};

}  // namespace jaxreduce::gpu
