#include <algorithm>

#include "core/partition.h"
#include "gpu/collectives/unpack.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

constexpr int kPiecesPerLaunch = 128;  // a kernel's argument has at most 4 KiB
constexpr int kUnpackThreads = 256;
constexpr int64_t kUnpackBytesPerBlock = 16 << 10;

struct UnpackParams {
  int rows;
  int blocks_per_row;
  int64_t stride;
  Piece pieces[kPiecesPerLaunch];
};

template <class Word>
__device__ bool CopyIfAligned(const std::byte* source, std::byte* target, int64_t bytes) {
  const auto bits =
      reinterpret_cast<uintptr_t>(source) | reinterpret_cast<uintptr_t>(target) | bytes;
  if (bits % sizeof(Word) != 0) return false;
  for (int i = threadIdx.x; i < bytes / static_cast<int>(sizeof(Word)); i += kUnpackThreads) {
    reinterpret_cast<Word*>(target)[i] = reinterpret_cast<const Word*>(source)[i];
  }
  return true;
}

// Every row of every piece has as many blocks as the longest one needs.
__global__ void UnpackPieces(const __grid_constant__ UnpackParams params) {
  const int line = blockIdx.x / params.blocks_per_row, row = line % params.rows;
  const Piece& piece = params.pieces[line / params.rows];
  const int64_t first = blockIdx.x % params.blocks_per_row * kUnpackBytesPerBlock;
  const int64_t rest = piece.bytes - first;
  if (rest <= 0) return;
  const std::byte* source = piece.source + row * params.stride + first;
  std::byte* target = piece.target + row * piece.bytes + first;
  const int64_t bytes = rest < kUnpackBytesPerBlock ? rest : kUnpackBytesPerBlock;
  if (CopyIfAligned<uint4>(source, target, bytes)) return;
  if (CopyIfAligned<uint32_t>(source, target, bytes)) return;
  CopyIfAligned<uint8_t>(source, target, bytes);
}

}  // namespace

void LaunchUnpack(const Unpacking& unpacking, Stream stream) {
  const int total = unpacking.pieces.size();
  for (int first = 0; first < total; first += kPiecesPerLaunch) {
    const int count = std::min(kPiecesPerLaunch, total - first);
    UnpackParams params{unpacking.rows, 1, unpacking.stride, {}};
    for (int i = 0; i < count; ++i) {
      params.pieces[i] = unpacking.pieces[first + i];
      const int blocks = CeilDiv(params.pieces[i].bytes, kUnpackBytesPerBlock);
      params.blocks_per_row = std::max(params.blocks_per_row, blocks);
    }
    kKernel<UnpackPieces>.Enqueue(
        params, stream,
        {.grid = count * params.rows * params.blocks_per_row, .block = kUnpackThreads});
  }
}

}  // namespace jaxreduce::gpu
