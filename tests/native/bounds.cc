// Every kind of kernel, on awkward shapes in buffers with no byte to spare, for compute-sanitizer's
// memcheck and for the emulator. Other tests check the results.
#include <array>
#include <string_view>

#include "fused_sums.h"
#include "gpu/collectives/arrays.h"
#include "gpu/collectives/repack.h"
#include "gpu/fused/all_reduce_rms_norm.h"
#include "gpu/fused/collective_matmul.h"
#include "gpu/fused/sliced.h"
#include "gpu/gemm/async_input.h"
#include "gpu/quantize/quantize.h"
#include "rig.h"
#include "round_trips.h"
#include "runner.h"

namespace jaxreduce::gpu {
namespace {

using namespace std::chrono_literals;

constexpr Dtype kHalf = Dtype::kBFloat16;
constexpr Dtype kFloatDtypes[] = {Dtype::kFloat32, Dtype::kFloat16, Dtype::kBFloat16};

std::vector<Compression> Compressions(Dtype dtype) {
  std::vector<Compression> all(std::begin(kCodecs), std::end(kCodecs));
  all.push_back(Compression::kNone);
  if (dtype != Dtype::kFloat16) all.push_back(Compression::kLossless);
  return all;
}

// A buffer of one size for each rank. Allocating waits for the GPU, so it comes before any launch.
class Buffers {
 public:
  Buffers(int ranks, int64_t bytes) {
    while (ranks--) memory_.push_back(Allocate(bytes, Placement::kDevice, "a buffer"));
  }

  template <class T = void>
  T* At(int rank = 0) const {
    return reinterpret_cast<T*>(memory_[rank].get());
  }

 private:
  std::vector<Memory> memory_;
};

void Finish() { Check(cudaDeviceSynchronize(), "a kernel failed"); }

template <class LaunchKernel>
void OnEveryRank(Rig& rig, LaunchKernel launch) {
  for (int rank = 0; rank < rig.ranks(); ++rank) {
    launch(rank, rig.comm().DeviceCommOf(rank, 1, 30s));
  }
  Finish();
  rig.comm().ThrowIfFailed();
}

void Exchanges() {
  constexpr int kRanks = 3, kRows = kRanks * RoundTrips::kRows;
  auto run = [](Trip trip, ExchangeOptions options, int row_bytes) {
    Rig rig(kRanks, kVectorBytes);
    rig.timeout = 30s;
    RoundTrips trips(rig, kRows * row_bytes);
    const Buffers home(kRanks, kRows * row_bytes);
    OnEveryRank(rig, [&](int r, const DeviceComm&) {
      trips.Run(trip, options, r, home.At(r), kRows * row_bytes, row_bytes);
    });
  };
  for (Trip trip : kTrips) {
    for (Method method : {kSmall, kDirect}) {
      run(trip, {.method = method, .dtype = kHalf}, 5008);
      if (trip != Trip::kExperts) run(trip, {.method = method}, 5001);
    }
    for (Compression codec : Compressions(kHalf)) {
      run(trip, {.compression = codec, .dtype = kHalf}, 19 * 256);
    }
  }
}

// Two arrays with rows of odd lengths, packed into a wire with as many rows, and unpacked again.
void Repackings() {
  constexpr int64_t kRows = 3, kLengths[] = {131, 5}, kFirsts[] = {0, 256}, kJoined = 384;
  constexpr int32_t kOrder[kRows] = {2, 0, 1};
  const Buffers order(1, sizeof(kOrder));
  Copy(order.At(), kOrder, sizeof(kOrder));
  LoadKernelTable(0);
  auto run = [&](Dtype dtype, Compression codec, int64_t wire_bytes) {
    const int size = SizeOf(dtype);
    const Buffers first(1, kRows * kLengths[0] * size), second(1, kRows * kLengths[1] * size);
    const Buffers wire(1, kRows * wire_bytes);
    Repacking r{.packs = true,
                .compression = codec,
                .dtype = dtype,
                .value_bytes = size,
                .wire_dtype = dtype,
                .terms = 1,
                .float64 = {1},
                .wire = wire.At<std::byte>(),
                .wire_length = kJoined,
                .wire_bytes = wire_bytes,
                .order = order.At<int32_t>(),
                .rows = kRows,
                .joined_length = kJoined,
                .width = kJoined,
                .count = 2,
                .arrays = {{first.At<std::byte>(), kLengths[0], kFirsts[0]},
                           {second.At<std::byte>(), kLengths[1], kFirsts[1]}}};
    LaunchRepack(r, nullptr);
    r.packs = false;
    LaunchRepack(r, nullptr);
    Finish();
  };
  for (Dtype dtype : {Dtype::kByte, Dtype::kFloat16, Dtype::kFloat32, Dtype::kFloat64}) {
    run(dtype, Compression::kNone, kJoined * SizeOf(dtype));
  }
  for (Compression codec : kCodecs) {
    run(kHalf, codec, RoundUp(kJoined / TraitsOf(codec).values * TraitsOf(codec).wire_bytes, 16));
  }
}

void RunCollective(Rig& rig, const Collective& c) {
  const Buffers input(rig.ranks(), c.operand_count(rig.ranks()) * SizeOf(c.dtype));
  const Buffers output(rig.ranks(), c.result_count(rig.ranks()) * SizeOf(c.dtype));
  OnEveryRank(rig, [&](int r, const DeviceComm& device_comm) {
    Launch(c, MakePlan(c, rig.shape()), device_comm, input.At(r), output.At(r), rig.stream(r));
  });
}

void Collectives() {
  for (int ranks : {2, 3, 8}) {
    Rig rig(ranks, kVectorBytes, {.workspace_bytes = ranks << 20});
    for (Dtype dtype : kFloatDtypes) {
      for (int64_t units : {1, 37, 9001}) {
        for (Compression codec : Compressions(dtype)) {
          const int64_t count =
              units * GeometryOf({dtype, 0, {}, codec}).block_bytes / SizeOf(dtype);
          for (Method method : kChunkedMethods) {
            const bool is_staged = method.protocol == Protocol::kSimple && !method.over_pcie;
            if (codec != Compression::kNone && !is_staged) continue;
            RunCollective(rig, {dtype, count, method, codec});
            for (Operation operation : {Operation::kReduceScatter, Operation::kAllGather}) {
              RunCollective(rig, {dtype, ranks * count, method, codec, operation});
            }
          }
          if (codec != Compression::kNone) continue;
          for (Method method : kOneShots) RunCollective(rig, {dtype, count, method});
        }
      }
    }
    for (Method method : {kOneShots[0], kOneShots[1], kStaged, kDirect, kPairwise}) {
      RunCollective(rig, {Dtype::kFloat64, 2 * 37, method});
    }
    OnEveryRank(rig, [&](int r, const DeviceComm& at) { LaunchBarrier(at, rig.stream(r)); });
  }
}

// Arrays that end within a vector, and whose chunks begin within one.
void SeveralArrays() {
  constexpr int kRanks = 3;
  Rig rig(kRanks, kVectorBytes);
  auto run = [&](Operation operation, Method method) {
    std::vector<Buffers> buffers;
    std::vector<Array> arrays[kRanks];
    for (int64_t chunk : {1, 8, 1001}) {
      const Collective c{kHalf, kRanks * chunk, method, Compression::kNone, operation};
      Buffers input(kRanks, 2 * c.operand_count(kRanks)),
          output(kRanks, 2 * c.result_count(kRanks));
      for (int r = 0; r < kRanks; ++r) arrays[r].push_back({c, input.At(r), output.At(r)});
      for (Buffers* used : {&input, &output}) buffers.push_back(std::move(*used));
    }
    OnEveryRank(rig, [&](int r, const DeviceComm& device_comm) {
      LaunchArrays(arrays[r], rig.shape(), device_comm, rig.stream(r));
    });
  };
  for (Method method : kOneShots) run(Operation::kAllReduce, method);
  for (Operation operation : kOperations) {
    for (Method method : kChunkedMethods) run(operation, method);
  }
}

void Norms() {
  for (int ranks : {2, 5}) {
    Rig rig(ranks, kVectorBytes);
    for (int rows : {1, 3, 200}) {
      for (int width : {8, 1000, 8192}) {
        for (bool fp8 : {false, true}) {
          const Norm norm{rows, width, width, 1e-6, /*float32_weight=*/rows == 3, fp8};
          const Collective c{kHalf, int64_t{rows} * width, fp8 ? kSmall : kOneShots[0]};
          const Buffers input(ranks, c.bytes()), total(ranks, c.bytes()),
              residual(ranks, c.bytes()), weight(ranks, width * (norm.float32_weight ? 4 : 2)),
              normed(ranks, fp8 ? c.count : c.bytes()), scales(ranks, 4 * rows);
          OnEveryRank(rig, [&](int r, const DeviceComm& device_comm) {
            LaunchAllReduceNorm(c, norm, rig.shape(), device_comm, input.At(r), total.At(r),
                                {residual.At(r), weight.At(r), normed.At(r), scales.At<float>(r)},
                                rig.stream(r));
          });
        }
      }
    }
  }
}

// Lengths that end within a block's columns and within its depth. Of the indices into the stacks,
// the first and the last are out of range.
void FusedSumsAndMatmuls() {
  Rig rig(3, kVectorBytes);
  rig.timeout = 30s;
  const FusedSums fused(rig);
  uint32_t seed = 0;
  for (FusedForm form : {FusedForm{.rows = 1, .width = 16, .depth = 1288, .columns = {1040}},
                         {.rows = 9, .width = 144, .depth = 136, .columns = {16, 80}, .splits = 2},
                         {.rows = 33, .width = 144, .depth = 200, .columns = {48}, .splits = 2},
                         {.rows = 64, .width = 48, .depth = 40, .columns = {144, 16}},
                         {.rows = 3, .width = 8, .depth = 8, .columns = {8, 136}},
                         {.rows = 2, .width = 8200},
                         {.rows = 119, .width = 40}}) {
    for (bool has_int8 : {false, true}) {
      form.activates = form.n(), form.prefetches = true;
      form.has_int8 = has_int8, form.sums_float32 = has_int8 && form.rows > 2;
      form.layer = has_int8 == form.rows % 2 ? 0 : std::size(FusedSums::kLayers) - 1;
      if (has_int8 && form.width == 8) continue;  // its rows would not be whole vectors
      ++seed;
      OnEveryRank(rig, [&](int r, const DeviceComm&) { fused.Run(r, form, seed); });
    }
  }
  const Tally tally = rig.TakeTally();
  Expect(tally.wrong + tally.nans == 0, "no wrong value");
}

void Quantize(Dtype dtype, Scaling scaling, int64_t width, int missing_bytes = 0) {
  const int64_t rows = scaling == Scaling::kPerToken ? 5 : 1;
  const Buffers input(1, rows * width * SizeOf(dtype)), codes(1, rows * width - missing_bytes),
      parameter(1, 4), scales(1, 4 * rows), maxima(1, 4 * kMaxPartialMaxima);
  LaunchQuantize({dtype, Fp8::kE4M3Fn, scaling, rows, width, input.At(), parameter.At<float>(),
                  codes.At<uint8_t>(), scales.At<float>()},
                 maxima.At<float>(), nullptr);
  Finish();
}

void Quantizers() {
  for (Dtype dtype : kFloatDtypes) {
    for (Scaling scaling : {Scaling::kStatic, Scaling::kPerTensor, Scaling::kPerToken}) {
      for (int width : {1, 7, 8, 100, 4096, 4099, 70'001, 140'000}) Quantize(dtype, scaling, width);
    }
  }
}

void ExpertWeights() {
  const int32_t sizes[] = {1, 0, 5};
  const Buffers on_gpu(1, sizeof(sizes));
  Check(cudaMemcpy(on_gpu.At(), sizes, sizeof(sizes), cudaMemcpyHostToDevice), "a copy failed");
  for (Dtype dtype : kFloatDtypes) {
    for (auto [k, n] : {std::array{8, 8}, {144, 40}, {4112, 24}}) {
      const Buffers weights(1, 3 * k * n * SizeOf(dtype)), codes(1, 3 * k * n), scales(1, 12 * n);
      LaunchQuantize({dtype, 3, k, n, on_gpu.At<int32_t>(), weights.At(), codes.At<uint8_t>(),
                      scales.At<float>()},
                     nullptr);
      Finish();
    }
  }
}

struct Matrices {
  Matrices(int ranks, int m, int n, int k)
      : m(m), n(n), k(k), a(ranks, 2L * m * k), b(ranks, 2L * k * n), d(ranks, 2L * m * n) {}

  GemmArgs Of(int rank, bool column_major_b, bool column_major_a = false) const {
    GemmArgs args{kHalf, m, n, k, column_major_b, a.At(rank), b.At(rank), d.At(rank)};
    args.column_major_a = column_major_a;
    return args;
  }

  int m, n, k;
  Buffers a, b, d;
};

void AsyncInputs() {
  LoadKernelTable(0);
  PrepareAsyncInput(0);
  constexpr int kChunks = 4;
  const Buffers raised(1, 4 * kChunks);
  Fill(raised.At(), 1, 4 * kChunks);
  for (auto [m, n, k] : {std::array{8, 8, 8}, {1400, 520, 72}, {4096, 1280, 256}}) {
    const Matrices matrices(1, m, n, k);
    const Buffers copy(1, 2L * m * k);
    const sm90::Signals signals = DescribeSignals(raised.At<uint32_t>(), m / kChunks, 30s);
    LaunchCopyWhenRaised(signals, kChunks, matrices.a.At(), copy.At(), 2L * m * k, nullptr);
    for (bool column_major : {false, true}) {
      if (!IsSm90(0)) break;
      const int sms = SmCount(0);
      LaunchGemm(PlanAsyncInputMatmul(matrices.Of(0, column_major), signals, 1, sms), nullptr);
    }
    Finish();
    ThrowIfChunkWasLate();
  }
}

// The matrix that travels has `m` rows of `width` values. The matmul's third size is `other`.
void CollectiveMatmul(Rig& rig, int m, int width, int other, const OverlapOptions& options) {
  const int ranks = rig.ranks();
  const Matrices up(ranks, m, other, width), down(ranks, m, width, other);
  const Buffers chunk(ranks, 2L * m * width / ranks), counts(ranks, 4 * kMaxProgressCounts);
  OnEveryRank(rig, [&](int r, const DeviceComm& device_comm) {
    LaunchAllGatherMatmul(rig.shape(), device_comm, up.Of(r, false), options, chunk.At(r),
                          counts.At<uint32_t>(r), rig.stream(r));
  });
  auto sum = [&](Operation operation, const Buffers& result, bool column_major_a) {
    OnEveryRank(rig, [&](int r, const DeviceComm& device_comm) {
      LaunchMatmulSum(operation, rig.shape(), device_comm,
                      down.Of(r, !column_major_a, column_major_a), options, result.At(r),
                      counts.At<uint32_t>(r), rig.stream(r));
    });
  };
  sum(Operation::kReduceScatter, chunk, false);
  sum(Operation::kAllReduce, up.a, m % 8 == 0);
}

void CollectiveMatmuls() {
  if (!IsSm90(0)) return;
  for (auto [ranks, rows, width, other] :
       {std::array{2, 128, 8, 8}, {3, 384, 520, 200}, {8, 256, 72, 8}}) {
    Rig rig(ranks, kVectorBytes);
    for (Compression codec : Compressions(kHalf)) {
      const bool is_coded = codec != Compression::kNone;
      const int columns = is_coded ? kCodedRunMultiple : 3 * kRunMultiple;
      for (Method method : {kStaged, kDirect}) {
        if (is_coded && method.protocol == Protocol::kDirect) continue;
        CollectiveMatmul(rig, ranks * rows, width, other, {method, codec});
        CollectiveMatmul(rig, ranks * rows, width, 8,
                         {method, codec, {}, kChunkRowMultiple * width});
        CollectiveMatmul(rig, is_coded ? 3 : 136, 2 * ranks * columns, 8,
                         {method, codec, {}, columns});
      }
    }
  }
}

// The index is far beyond the array, so it is clamped to the last slice.
void Slices() {
  constexpr int kSlices = 3;
  for (auto [ranks, runs, run] : {std::array{2, 1, 8}, {3, 5, 16}, {4, 37, 1000}}) {
    Rig rig(ranks, kVectorBytes);
    const int64_t part = runs * run;
    const Buffers index(ranks, 4), whole(ranks, 2 * part * ranks);
    for (int r = 0; r < ranks; ++r) Fill(index.At(r), 1, 4);
    auto launch = [&](Operation operation, Method method, bool is_wide) {
      const Collective c{kHalf, part * ranks, method, Compression::kNone, operation};
      const Buffers stack(ranks, 2 * kSlices * part << is_wide);
      const bool gathers = operation == Operation::kAllGather;
      OnEveryRank(rig, [&](int r, const DeviceComm& device_comm) {
        LaunchSliced({c, (gathers ? stack : whole).At(r), (gathers ? whole : stack).At(r)},
                     {run, kSlices, index.At<int32_t>(r), 0, 1, is_wide}, rig.shape(), device_comm,
                     rig.stream(r));
      });
    };
    for (Method method : {kStaged, kDirect}) {
      for (bool is_wide : {false, true}) launch(Operation::kAllGather, method, is_wide);
      launch(Operation::kReduceScatter, method, true);
    }
  }
}

void GroupedMatmul(int m, int n, int k, const std::vector<int32_t>& sizes) {
  using enum sm90::GroupedProduct;
  const int groups = sizes.size();
  const int64_t x = int64_t{m} * k, y = int64_t{m} * n, w = int64_t{groups} * k * n;
  const Buffers on_gpu(1, 4 * groups), scratch(1, 4), rows(1, 4 * m), columns(1, 4 * groups * n);
  Check(cudaMemcpy(on_gpu.At(), sizes.data(), 4 * groups, cudaMemcpyHostToDevice), "a copy failed");
  auto run = [&](sm90::GroupedProduct product, int lhs_bytes, int rhs_bytes, int result_bytes) {
    const bool is_gradient = product == kWeightsGradient, is_fp8 = lhs_bytes == 1;
    const Buffers lhs(1, x * lhs_bytes), rhs(1, (is_gradient ? y : w) * rhs_bytes),
        result(1, (is_gradient ? w : y) * result_bytes);
    const sm90::GroupedArgs args{product,
                                 kHalf,
                                 m,
                                 n,
                                 k * lhs_bytes / 2,
                                 groups,
                                 on_gpu.At<int32_t>(),
                                 lhs.At(),
                                 rhs.At(),
                                 result.At(),
                                 result_bytes == 4,
                                 rhs_bytes < lhs_bytes,
                                 is_fp8 ? rows.At<float>() : nullptr,
                                 is_fp8 ? columns.At<float>() : nullptr};
    Fill(scratch.At(), 0, 4);
    LaunchGemm(PlanGroupedMatmul(args, SmCount(0), scratch.At<uint32_t>()), nullptr);
    Finish();
  };
  for (int result_bytes : {2, 4}) {
    for (auto product : {kForward, kTransposed, kWeightsGradient}) run(product, 2, 2, result_bytes);
    run(kForward, 2, 1, result_bytes);
    run(kTransposed, 1, 1, result_bytes);
  }
}

void GroupedMatmuls() {
  if (!IsSm90(0)) return;
  LoadKernelTable(0);
  for (auto [m, n, k] : {std::array{1, 16, 16}, {333, 272, 80}, {2501, 4112, 1040}}) {
    GroupedMatmul(m, n, k, {m / 3, 0, 1, m / 2});
    GroupedMatmul(m, n, k, {-m, m - 1, INT32_MAX, INT32_MAX, INT32_MIN});
  }
  GroupedMatmul(100, 48, 32, std::vector<int32_t>(70, 3));
}

}  // namespace
}  // namespace jaxreduce::gpu

int main(int argc, char** argv) {
  using namespace jaxreduce;
  using namespace jaxreduce::gpu;
  ConfigureDriver();
  if (argc == 2 && argv[1] == std::string_view("--overrun")) {  // both have to find this
    Quantize(Dtype::kFloat32, Scaling::kStatic, 101, /*missing_bytes=*/1);
    return 0;
  }
  return RunTests(argc, argv,
                  {{"collectives", Collectives},
                   {"several_arrays", SeveralArrays},
                   {"repackings", Repackings},
                   {"exchanges", Exchanges},
                   {"norms", Norms},
                   {"fused_sums", FusedSumsAndMatmuls},
                   {"quantizers", Quantizers},
                   {"expert_weights", ExpertWeights},
                   {"async_inputs", AsyncInputs},
                   {"collective_matmuls", CollectiveMatmuls},
                   {"slices", Slices},
                   {"grouped_matmuls", GroupedMatmuls}});
}
