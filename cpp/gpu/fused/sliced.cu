#include "gpu/collectives/direct.cuh"
#include "gpu/collectives/launch.h"
#include "gpu/fused/sliced.h"

namespace jaxreduce::gpu {
namespace {

struct SlicedParams {
  KernelParams common;
  Slice slice;
  int64_t slice_bytes;  // from one slice's start to the next
  bool is_direct;
};

// A gather's wire for a float32 input.
template <class Format>
struct Narrowing : Plain<Format> {
  struct Wide {
    Vector halves[2];
  };
  static constexpr int kUnitDepth = 4;

  __device__ static Wide Load(const void* operand, int64_t i) {
    return {LoadOperand(operand, 2 * i), LoadOperand(operand, 2 * i + 1)};
  }

  __device__ static Vector Encode(const Wide& wide) {
    float values[8];
    JR_UNROLL for (int h = 0; h < 2; ++h) gpu::Widen<Float32>(wide.halves[h], values + 4 * h);
    return Round<Format>(values);
  }
};

// A scatter's wire for a float32 output. The sum is rounded first, as it would be without a cast.
template <class Format>
struct Widening : Plain<Format> {
  static constexpr int kStoredVectors = 2;

  __device__ static void Store(void* operand, int64_t i, int /*lanes*/, Vector sum) {
    float values[8];
    gpu::Widen<Format>(sum, values);
    JR_UNROLL for (int h = 0; h < 2; ++h) {
      StoreOperand(operand, 2 * i + h, Round<Float32>(values + 4 * h));
    }
  }
};

template <Operation kOperation, class Format, class Wire, int kRanks>
__global__ void __launch_bounds__(kDirectThreads, 1)
    Sliced(const __grid_constant__ SlicedParams given) {
  __shared__ uint64_t words[sizeof(KernelParams) / 8];
  auto& params = *reinterpret_cast<KernelParams*>(words);
  if (threadIdx.x + threadIdx.y == 0) {
    const Slice& slice = given.slice;
    const int index = slice.count > 1 ? slice.first + slice.step * *slice.index : 0;
    const int64_t offset = min(max(index, 0), slice.count - 1) * given.slice_bytes;
    params = given.common;
    if constexpr (kOperation == Operation::kAllGather) {
      params.input = static_cast<const std::byte*>(params.input) + offset;
    } else {
      params.output = static_cast<std::byte*>(params.output) + offset;
    }
  }
  __syncthreads();
  NoHooks hooks;
  if (given.is_direct &&
      TryArrayDirectly<kOperation, Format, kRanks, InRuns<Wire>>(params, hooks, blockDim.x)) {
    return;
  }
  Stage<kOperation, Wire, kRanks>(params, hooks);
}

const Kernel<SlicedParams>* FindSlicedKernel(const Collective& c, bool is_wide, int ranks) {
  using enum Operation;
  return WithUnrolledRanks(ranks, [&]<class Ranks>(Ranks) -> const Kernel<SlicedParams>* {
    auto casting = [&]<class Format>(Format) -> const Kernel<SlicedParams>* {
      if (c.operation == kAllGather) {
        return &kKernel<Sliced<kAllGather, Format, Narrowing<Format>, Ranks::value>>;
      }
      return &kKernel<Sliced<kReduceScatter, Format, Widening<Format>, Ranks::value>>;
    };
    if (is_wide) return c.dtype == Dtype::kFloat16 ? casting(Float16{}) : casting(BFloat16{});
    return &kKernel<Sliced<kAllGather, Float32, Plain<Float32>, Ranks::value>>;
  });
}

}  // namespace

void LaunchSliced(const Array& array, const Slice& slice, const CommShape& shape,
                  const DeviceComm& comm, Stream stream) {
  const Collective& c = array.collective;
  const bool gathers = c.operation == Operation::kAllGather;
  const int64_t run_bytes = slice.run * SizeOf(c.dtype);
  if (c.method.algorithm != Algorithm::kTwoShot || c.method.protocol == Protocol::kLowLatency ||
      c.compression != Compression::kNone || !c.traits().is_chunked() || run_bytes % kVectorBytes ||
      (slice.is_wide ? SizeOf(c.dtype) != 2 : !gathers)) {
    throw Error(c.traits().target, " has no kernel for such a slice");
  }
  RequireAligned(array.input, array.output);
  const Plan plan = MakePlan(c, shape);
  const int64_t run = run_bytes / kVectorBytes;
  SlicedParams params{ParamsOf(c, plan, comm, {&array, 1}), slice, run_bytes << slice.is_wide,
                      plan.is_direct()};
  params.common.input = array.input;
  params.common.output = array.output;
  (gathers ? params.common.input_runs : params.common.output_runs) =
      Runs(plan.chunks.length, run, run * slice.count);
  const int threads = std::min(plan.threads, kDirectThreads / plan.thread_groups);
  FindSlicedKernel(c, slice.is_wide, shape.ranks)
      ->Enqueue(params, stream, {.grid = plan.blocks, .block = dim3(threads, plan.thread_groups)});
}

}  // namespace jaxreduce::gpu
