// The weights go from memory straight to the registers of the tensor cores' instruction, as its
// larger operand. A sum does not care in which order it meets k, so a lane takes the places in that
// instruction that suit its loads: 8 rows of 8 columns, and those 8 values of one token.
#include <type_traits>

#include "core/partition.h"
#include "gpu/gemm/int8.cuh"
#include "gpu/gemm/skinny.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kPatch = 8;  // a lane's rows and columns, and the tokens of an instruction
constexpr int kWarpDepth = 4 * kPatch, kWarps = kSkinnyDepth / kWarpDepth;
constexpr int kSkinnyThreads = kWarps * kWarp;

JR_INLINE int StripsOf(const SkinnyMatmul::Term& term) {
  return (term.columns + kSkinnyColumns - 1) / kSkinnyColumns;
}

// A block's work: one split of kSkinnyColumns columns. The splits take turns along k, so all blocks
// read the weights from their start.
struct Item {
  __device__ Item(const SkinnyMatmul& matmul, int number)
      : term(matmul.terms), split(number % matmul.splits) {
    int strip = number / matmul.splits;
    for (; strip >= StripsOf(*term); ++term) strip -= StripsOf(*term), first_of_term += term->columns;
    first = strip * kSkinnyColumns;
  }

  const SkinnyMatmul::Term* term;
  int split, first, first_of_term = 0;  // the columns within the term, and among all
};

// Multiplies one item after another. `Row` is 8 weights, and there are up to 8 * kTiles tokens.
template <class Format, class Row, int kTiles>
class Multiplier {
 public:
  __device__ explicit Multiplier(const SkinnyMatmul& matmul) : matmul_(matmul) {}

  // Starts the loads that need no x.
  __device__ void Begin(const Item& item) {
    const int column = item.first + Octet() * kPatch;
    row_stride_ = item.term->columns / kPatch;
    depth_ = item.split * kSkinnyDepth + threadIdx.x / kWarp * kWarpDepth + Quarter() * kPatch;
    // A lane without columns repeats the first ones, because it still has to load its token.
    weights_ = reinterpret_cast<const Row*>(item.term->weights.data()) +
               (column < item.term->columns ? column : item.first) / kPatch;
    x_ = static_cast<const Vector*>(item.term->x);
    JR_UNROLL for (int stage = 0; stage < kStages; ++stage) LoadWeights(stage, stage);
  }

  __device__ void Run() {
    JR_UNROLL for (auto& tile : sums_) {
      JR_UNROLL for (int i = 0; i < 16; ++i) tile[i / 4][i % 4] = 0;
    }
    JR_UNROLL for (int stage = 0; stage < kStages; ++stage) LoadTokens(stage, stage);
    for (int left = matmul_.k; left > 0; left -= kStages * Stride(), depth_ += kStages * Stride()) {
      JR_UNROLL for (int stage = 0; stage < kStages; ++stage) {
        Multiply(stage);
        LoadWeights(stage, kStages + stage);
        LoadTokens(stage, kStages + stage);
      }
    }
  }

  // Adds the warps' sums in order.
  __device__ void Store(const Item& item) const {
    __shared__ float2 of_warps[kWarps][kPatch][kWarp + 1];
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp;
    const int column = item.first + 2 * lane;
    JR_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      if (tile * kPatch >= matmul_.m) break;
      JR_UNROLL for (int i = 0; i < 8; ++i) {
        const float* four = sums_[tile][i / 2];
        of_warps[warp][2 * Quarter() + i % 2][4 * Octet() + i / 2] = {four[i % 2], four[2 + i % 2]};
      }
      __syncthreads();
      float2 total = of_warps[0][warp][lane];
      JR_UNROLL for (int other = 1; other < kWarps; ++other) {
        total.x += of_warps[other][warp][lane].x;
        total.y += of_warps[other][warp][lane].y;
      }
      if (const int token = tile * kPatch + warp; token < matmul_.m && column < item.term->columns) {
        const int64_t row = item.split * matmul_.m + token;
        *reinterpret_cast<float2*>(matmul_.parts + row * matmul_.n + item.first_of_term + column) =
            total;
      }
      __syncthreads();
    }
  }

 private:
  static_assert(kWarps == kPatch && kSkinnyColumns == 2 * kWarp);
  static constexpr bool kHasInt8 = sizeof(Row) == kPatch;
  static constexpr int kStages = kHasInt8 && kTiles == 1 ? 4 : 2;

  __device__ static int Octet() { return threadIdx.x % kWarp / 4; }  // its columns, and its token
  __device__ static int Quarter() { return threadIdx.x % 4; }        // its rows
  __device__ int Stride() const { return matmul_.splits * kSkinnyDepth; }

  __device__ void LoadWeights(int stage, int ahead) {
    const int depth = depth_ + ahead * Stride();
    const Row* first = weights_ + int64_t{depth} * row_stride_;
    JR_UNROLL for (int row = 0; row < kPatch; ++row) {
      rows_[stage][row] = depth < matmul_.k ? LoadStreaming(first + row * row_stride_) : Row{};
    }
  }

  __device__ void LoadTokens(int stage, int ahead) {
    const int depth = depth_ + ahead * Stride();
    JR_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      const int token = tile * kPatch + Octet();
      const bool exists = depth < matmul_.k && token < matmul_.m;
      tokens_[stage][tile] =
          exists ? LoadBypassingL1(x_ + (token * matmul_.k + depth) / kPatch) : Vector{};
    }
  }

  // The values of one column in two neighbouring rows.
  __device__ static uint32_t Pair(const Row* rows, int column) {
    constexpr int kInAWord = kHasInt8 ? 4 : 2;
    auto word = [&](int row) { return (&rows[row].x)[column / kInAWord]; };
    if constexpr (kHasInt8) {
      return WidenInt8Pair<Format>(__byte_perm(word(0), word(1), 0x400 + column % 4 * 0x101));
    } else {
      return __byte_perm(word(0), word(1), column % 2 ? 0x7632 : 0x5410);
    }
  }

  __device__ void Multiply(int stage) {
    JR_UNROLL for (int half = 0; half < 2; ++half) {
      const Row* rows = rows_[stage] + 4 * half;
      JR_UNROLL for (int column = 0; column < kPatch; column += 2) {
        const Vector a = {Pair(rows, column), Pair(rows, column + 1), Pair(rows + 2, column),
                          Pair(rows + 2, column + 1)};
        JR_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
          const Vector b = tokens_[stage][tile];
          MultiplyAdd<Format>(a, half ? uint2{b.z, b.w} : uint2{b.x, b.y}, sums_[tile][column / 2]);
        }
      }
    }
  }

  const SkinnyMatmul& matmul_;
  const Row* weights_;
  const Vector* x_;
  int row_stride_, depth_;
  Row rows_[kStages][kPatch];
  Vector tokens_[kStages][kTiles];
  float sums_[kTiles][kPatch / 2][4];
};

struct SkinnyParams {
  SkinnyMatmul matmul;
  int items;
};

template <class Format, class Row, int kTiles>
__global__ void __launch_bounds__(kSkinnyThreads, kTiles == 1 ? 2 : 1)
    Skinny(const __grid_constant__ SkinnyParams params) {
  Multiplier<Format, Row, kTiles> multiplier(params.matmul);
  multiplier.Begin(Item(params.matmul, blockIdx.x));
  AwaitPreviousKernel();
  for (int number = blockIdx.x; number < params.items; number += gridDim.x) {
    const int next = number + gridDim.x;
    if (next >= params.items) AllowNextKernel();
    multiplier.Run();
    if (next < params.items) multiplier.Begin(Item(params.matmul, next));
    multiplier.Store(Item(params.matmul, number));
  }
}

template <class Format, class Row>
const Kernel<SkinnyParams>& SkinnyFor(int tokens) {
  if (tokens <= kPatch) return kKernel<Skinny<Format, Row, 1>>;
  if (tokens <= 4 * kPatch) return kKernel<Skinny<Format, Row, 4>>;
  return kKernel<Skinny<Format, Row, kMaxSkinnyRows / kPatch>>;
}

template <class Format>
const Kernel<SkinnyParams>& SkinnyFor(const SkinnyMatmul& matmul) {
  return matmul.has_int8 ? SkinnyFor<Format, uint2>(matmul.m) : SkinnyFor<Format, Vector>(matmul.m);
}

}  // namespace

int BlocksFor(const SkinnyMatmul& matmul) {
  int strips = 0;
  for (const SkinnyMatmul::Term& term : matmul.terms) strips += StripsOf(term);
  return strips * matmul.splits;
}

void LaunchSkinnyMatmul(const SkinnyMatmul& matmul, int blocks, bool starts_early, Stream stream) {
  (matmul.dtype == Dtype::kFloat16 ? SkinnyFor<Float16>(matmul) : SkinnyFor<BFloat16>(matmul))
      .Enqueue({matmul, BlocksFor(matmul)}, stream,
               {.grid = blocks, .block = kSkinnyThreads, .beside_previous = starts_early});
}

}  // namespace jaxreduce::gpu
