#include "gpu/collectives/plan.h"
#include "gpu/fused/fused_sum.h"
#include "gpu/fused/row_shortcuts.cuh"
#include "gpu/fused/sum_of_rows.cuh"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kMostTeams = 8;         // each has a barrier
constexpr int kPrefetchBytes = 4096;  // with one instruction

// The first blocks of a grid have rows. The others only prefetch.
struct Grid {
  int row_blocks;
  float prefetched;  // the share of each of the upcoming weights
};

struct SumParams {
  RowStep step;
  shortcuts::Term term;
  shortcuts::Norm norm;
  int team_warps, teams;
  int rows;  // in a block
  bool two_shot, allows_next;
  DeviceComm comm;
  Grid grid;
};

struct ActivationParams {
  RowStep step;
  shortcuts::Activation shortcut;
  Grid grid;
};

// It lets the matmul before it have the memory to itself.
__device__ void PrefetchWeights(const RowStep& step, Grid grid) {
  AwaitPreviousKernel();
  const unsigned blocks = gridDim.x - grid.row_blocks;
  _Pragma("unroll 1") for (const Weights& weights : step.upcoming) {
    const std::byte* data = weights.stack + weights.Layer() * weights.bytes;
    const unsigned pieces = weights.bytes / kPrefetchBytes;
    const unsigned wanted = min(static_cast<unsigned>(pieces * grid.prefetched), pieces);
    for (unsigned i = blockIdx.x - grid.row_blocks + threadIdx.x * blocks; i < wanted;
         i += blocks * blockDim.x) {
      PrefetchIntoL2(data + size_t{i} * kPrefetchBytes, kPrefetchBytes);
    }
  }
}

template <int kRanks>
__global__ void __launch_bounds__(kMaxRowThreads, 1)
    LowLatencyRows(const __grid_constant__ SumParams params) {
  __shared__ Vector sums[kMaxFusedVectors];
  if (static_cast<int>(blockIdx.x) >= params.grid.row_blocks) {
    return PrefetchWeights(params.step, params.grid);
  }
  const RowProgram& program = params.step.program;
  const int first = blockIdx.x * params.rows, rows = min(program.rows - first, params.rows);
  const int row_vectors = program.width / (program.sum_type == RowType::kFloat32 ? 4 : 8);
  const int team = threadIdx.x / kWarp / params.team_warps;
  const int own = team < params.teams ? team : rows;
  LowLatencyProtocol<kRanks> protocol(params.comm);
  RowMachine machine(program, team, params.team_warps, 0);
  if (own < rows) params.norm.Prefetch(machine, first + own);
  AwaitPreviousKernel();
  _Pragma("unroll 1") for (bool has_totals = false;; has_totals = true) {
    _Pragma("unroll 1") for (int row = own; row < rows; row += params.teams) {
      Vector* const sum = sums + row * row_vectors;
      machine.Clear();
      has_totals ? params.norm.Run(machine, first + row, sum)
                 : params.term.Run(machine, first + row, sum);
      machine.Run(has_totals ? params.norm.rest() : params.term.rest(),
                  has_totals ? params.norm.end() : params.term.end(), first + row, sum);
    }
    if (has_totals) return;
    __syncthreads();
    if (params.allows_next) AllowNextKernel();  // any sooner, its loads would delay those above
    SumRows(protocol, params.comm.ranks, params.two_shot, rows * row_vectors, sums, sums,
            [&](const auto& vectors) {
              return WithRowFormat(program.sum_type, [&]<class Format>(Format) {
                return SumInOrder<Format>(vectors, params.comm.ranks, {});
              });
            });
  }
}

// A block has a piece of a row.
__global__ void __launch_bounds__(kWarp)
    Activation(const __grid_constant__ ActivationParams params) {
  if (static_cast<int>(blockIdx.x) >= params.grid.row_blocks) {
    return PrefetchWeights(params.step, params.grid);
  }
  const RowProgram& program = params.step.program;
  const int row = blockIdx.x % program.rows, piece = blockIdx.x / program.rows;
  RowMachine machine(program, 0, 1, piece * kWarp * kRowValues);
  params.shortcut.Prefetch(machine, row);
  AwaitPreviousKernel();
  machine.Clear();
  params.shortcut.Run(machine, row, nullptr);
  machine.Run(params.shortcut.rest(), params.shortcut.end(), row, nullptr);
}

// Launches the steps of one call.
class Launcher {
 public:
  Launcher(int gpu, int matmul_sms, const CommShape& shape, Stream stream)
      : stream_(stream),
        sms_(SmCount(gpu)),
        own_sms_(std::min(shape.sms, matmul_sms)),
        ranks_on_gpu_(sms_ / shape.sms),
        cache_bytes_(L2Bytes(gpu) / 3 / ranks_on_gpu_),
        can_overlap_(ArchitectureOf(gpu) >= 90) {}

  // Where ranks share a GPU, the blocks that wait for a late rank must leave it a whole SM.
  bool CanWait(const SkinnyMatmul& matmul, int beside) const {
    return (ranks_on_gpu_ - 1) * (BlocksFor(matmul, own_sms_) + beside) < sms_;
  }

  void Launch(const SkinnyMatmul& matmul, bool can_wait = true) {
    LaunchSkinnyMatmul(matmul, own_sms_, StartsEarly() && can_wait, stream_);
  }

  template <class Params>
  void Launch(const Kernel<Params>& kernel, int row_blocks, int threads, Params params) {
    int64_t bytes = 0;
    for (const Weights& weights : params.step.upcoming) bytes += weights.bytes;
    params.grid = {row_blocks, bytes > cache_bytes_ ? static_cast<float>(cache_bytes_) / bytes : 1};
    const int prefetchers = bytes ? CeilDiv(own_sms_, 4) : 0;
    kernel.Enqueue(params, stream_,
                   {.grid = row_blocks + prefetchers,
                    .block = dim3(threads),
                    .beside_previous = StartsEarly()});
  }

 private:
  bool StartsEarly() { return launched_++ > 0 && can_overlap_; }

  const Stream stream_;
  const int sms_, own_sms_, ranks_on_gpu_;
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
  const int most_threads = std::min(kMaxRowThreads, LowLatencyThreads(shape.ranks));
  const auto plan = MakeFusedPlan(call.collective, rows, row_vectors, shape);
  const int chunks = call.collective.method.algorithm == Algorithm::kTwoShot ? shape.ranks : 1;
  const int senders = plan ? RoundUp(CeilDiv(plan->rows * row_vectors, chunks), kWarp) : 0;
  if (!plan || std::max(senders, team_size) > most_threads) {
    throw Error(
        "this program was compiled for a larger JAXREDUCE_WORKSPACE_BYTES or JAXREDUCE_SMS");
  }
  const int teams = std::min({plan->rows, most_threads / team_size, kMostTeams});
  const int threads = std::max(senders, teams * team_size);
  const auto* kernel = WithUnrolledRanks(shape.ranks, []<class Ranks>(Ranks) {
    return static_cast<const Kernel<SumParams>*>(
        &kKernel<LowLatencyRows<Ranks::value>, 0, false, true>);
  });

  Launcher steps(gpu, call.matmul_sms, shape, stream);
  const bool after_waits = call.after && steps.CanWait(*call.after, plan->blocks);
  if (call.before) steps.Launch(*call.before);
  const RowProgram& program = call.sum.program;
  steps.Launch(*kernel, plan->blocks, threads,
               {.step = call.sum,
                .term = {program, 0, program.length_before_sum},
                .norm = {program, program.length_before_sum, program.length},
                .team_warps = team_size / kWarp,
                .teams = teams,
                .rows = plan->rows,
                .two_shot = chunks > 1,
                .allows_next = after_waits,
                .comm = comm});
  if (call.after) steps.Launch(*call.after, after_waits);
  if (const auto& step = call.activation) {
    const int pieces = CeilDiv(step->program.width, kWarp * kRowValues);
    steps.Launch(kKernel<Activation, 0, false, /*kHasCompany=*/true>, rows * pieces, kWarp,
                 {*step, {step->program, 0, step->program.length}});
  }
}

}  // namespace jaxreduce::gpu
