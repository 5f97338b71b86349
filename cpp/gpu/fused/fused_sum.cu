#include "gpu/collectives/plan.h"
#include "gpu/fused/fused_sum.h"
#include "gpu/fused/row_machine.cuh"
#include "gpu/fused/sum_of_rows.cuh"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kActivationThreads = 64;
constexpr int kPrefetchBytes = 4096;  // with one instruction

struct RowParams {
  RowStep step;
  int row_blocks;  // the grid's other blocks only prefetch
  int team_size;
  int rows;  // in a block
  bool two_shot, allows_next;
  float prefetched;  // the share of each of the upcoming weights
  DeviceComm comm;
};

__device__ void PrefetchWeights(const RowParams& params) {
  const int blocks = gridDim.x - params.row_blocks;
  const int64_t first = blockIdx.x - params.row_blocks + threadIdx.x * blocks;
  for (const Weights& weights : params.step.upcoming) {
    const int64_t pieces = weights.bytes / kPrefetchBytes, wanted = pieces * params.prefetched;
    for (int64_t i = first; i < min(wanted, pieces); i += blocks * blockDim.x) {
      PrefetchIntoL2(weights.data() + i * kPrefetchBytes, kPrefetchBytes);
    }
  }
}

template <int kRanks>
__global__ void __launch_bounds__(LowLatencyProtocol<kRanks>::kThreads, 1)
    LowLatencyRows(const __grid_constant__ RowParams params) {
  __shared__ Vector sums[kMaxFusedVectors];
  if (static_cast<int>(blockIdx.x) >= params.row_blocks) return PrefetchWeights(params);
  const RowProgram& program = params.step.program;
  const int first = blockIdx.x * params.rows, rows = min(program.rows - first, params.rows);
  const int row_bytes = program.width * (program.sum_type == RowType::kFloat32 ? 4 : 2);
  const RowArray sum{reinterpret_cast<std::byte*>(sums) - first * row_bytes, program.sum_type,
                     /*has_columns=*/true, false, 1, 0, program.width};
  const int team = threadIdx.x / params.team_size, teams = blockDim.x / params.team_size;
  LowLatencyProtocol<kRanks> protocol(params.comm);
  RowMachine machine(program, params.team_size, 0);
  AwaitPreviousKernel();
  if (params.allows_next) AllowNextKernel();
  for (int row = team; row < rows; row += teams) machine.PrefetchOperands(first + row);
  _Pragma("unroll 1") for (int begin = 0, end = program.length_before_sum;;) {
    _Pragma("unroll 1") for (int row = team; row - team < rows; row += teams) {
      machine.Run(begin, end, team < teams && row < rows ? first + row : -1, sum);
    }
    if (begin) return;
    begin = end, end = program.length;
    __syncthreads();
    SumRows(protocol, params.comm.ranks, params.two_shot, rows * row_bytes / kVectorBytes, sums,
            sums, [&](const auto& vectors) {
              return WithRowFormat(program.sum_type, [&]<class Format>(Format) {
                return SumInOrder<Format>(vectors, params.comm.ranks, {});
              });
            });
  }
}

// A block has a piece of a row.
__global__ void __launch_bounds__(kActivationThreads)
    Activation(const __grid_constant__ RowParams params) {
  if (static_cast<int>(blockIdx.x) >= params.row_blocks) return PrefetchWeights(params);
  const RowProgram& program = params.step.program;
  const int row = blockIdx.x % program.rows, piece = blockIdx.x / program.rows;
  RowMachine machine(program, kActivationThreads, piece * kActivationThreads * kRowValues);
  AwaitPreviousKernel();
  machine.PrefetchOperands(row);
  machine.Run(0, program.length, row, {});
}

// Launches the steps of one call.
class Launcher {
 public:
  Launcher(int gpu, const CommShape& shape, Stream stream)
      : shape_(shape),
        stream_(stream),
        sms_(SmCount(gpu)),
        ranks_on_gpu_(sms_ / shape.sms),
        cache_bytes_(L2Bytes(gpu) / 3 / ranks_on_gpu_),
        can_overlap_(ArchitectureOf(gpu) >= 90) {}

  // Where ranks share a GPU, the blocks that wait for a late rank must leave it a whole SM.
  bool CanWait(const SkinnyMatmul& matmul, int beside) const {
    return (ranks_on_gpu_ - 1) * (Blocks(matmul) + beside) < sms_;
  }

  void Launch(const SkinnyMatmul& matmul, bool can_wait = true) {
    LaunchSkinnyMatmul(matmul, Blocks(matmul), StartsEarly() && can_wait, stream_);
  }

  void Launch(const Kernel<RowParams>& kernel, int threads, RowParams params) {
    int64_t bytes = 0;
    for (const Weights& weights : params.step.upcoming) bytes += weights.bytes;
    params.prefetched = bytes > cache_bytes_ ? static_cast<float>(cache_bytes_) / bytes : 1;
    const int prefetchers = bytes ? CeilDiv(shape_.sms, 2) : 0;
    kernel.Enqueue(params, stream_,
                   {.grid = params.row_blocks + prefetchers,
                    .block = dim3(threads),
                    .beside_previous = StartsEarly()});
  }

 private:
  bool StartsEarly() { return launched_++ > 0 && can_overlap_; }

  int Blocks(const SkinnyMatmul& matmul) const {
    const int wanted = BlocksFor(matmul);
    return ranks_on_gpu_ > 1 ? CeilDiv(wanted, CeilDiv(wanted, shape_.sms)) : wanted;
  }

  const CommShape& shape_;
  const Stream stream_;
  const int sms_, ranks_on_gpu_;
  const int64_t cache_bytes_;
  const bool can_overlap_;
  int launched_ = 0;
};

}  // namespace

void LaunchFusedSum(const FusedSum& call, int gpu, const CommShape& shape, const DeviceComm& comm,
                    Stream stream) {
  const int rows = call.sum.program.rows, width = call.sum.program.width;
  const int row_vectors = width * SizeOf(call.collective.dtype) / kVectorBytes;
  const int team_size = RoundUp(CeilDiv(width, kRowValues), kWarp);
  const int most_threads = LowLatencyThreads(shape.ranks);
  const auto plan = MakeFusedPlan(call.collective, rows, row_vectors, shape);
  if (!plan || team_size > most_threads) {
    throw Error("this program was compiled for a larger JAXREDUCE_WORKSPACE_BYTES or JAXREDUCE_SMS");
  }
  const bool two_shot = call.collective.method.algorithm == Algorithm::kTwoShot;
  const int senders = RoundUp(CeilDiv(plan->rows * row_vectors, two_shot ? shape.ranks : 1), kWarp);
  const int threads = std::max(senders, std::min(plan->rows, most_threads / team_size) * team_size);
  const auto* kernel = WithUnrolledRanks(shape.ranks, []<class Ranks>(Ranks) {
    return static_cast<const Kernel<RowParams>*>(&kKernel<LowLatencyRows<Ranks::value>>);
  });

  Launcher steps(gpu, shape, stream);
  const bool after_waits = call.after && steps.CanWait(*call.after, plan->blocks);
  if (call.before) steps.Launch(*call.before);
  steps.Launch(*kernel, threads,
               {call.sum, plan->blocks, team_size, plan->rows, two_shot, after_waits, 0, comm});
  if (call.after) steps.Launch(*call.after, after_waits);
  if (call.activation) {
    const int pieces = CeilDiv(call.activation->program.width, kActivationThreads * kRowValues);
    steps.Launch(kKernel<Activation>, kActivationThreads, {*call.activation, rows * pieces});
  }
}

}  // namespace jaxreduce::gpu
