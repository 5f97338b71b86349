#include "gpu/gemm/gemm.h"
#include "gpu/gemm/sm90/kernel.cuh"

namespace jaxreduce::gpu::sm90 {
namespace {

using UseKernel = void (*)(const Gemm*, cudaStream_t);

template <class Format, bool kColumnMajorB>
constexpr UseKernel kByShape[] = {Use<Format, TileShape::k128x256, kColumnMajorB>,
                                  Use<Format, TileShape::k256x160, kColumnMajorB>,
                                  Use<Format, TileShape::k128x128, kColumnMajorB>};

const UseKernel* Kernels(Dtype dtype, bool column_major_b) {
  if (dtype == Dtype::kFloat16) {
    return column_major_b ? kByShape<Float16, true> : kByShape<Float16, false>;
  }
  return column_major_b ? kByShape<BFloat16, true> : kByShape<BFloat16, false>;
}

}  // namespace

void LoadGemms() {
  for (Dtype dtype : {Dtype::kFloat16, Dtype::kBFloat16}) {
    for (bool column_major_b : {false, true}) {
      for (TileShape shape : kTileShapes) {
        Kernels(dtype, column_major_b)[static_cast<int>(shape)](nullptr, nullptr);
      }
    }
  }
}

void LaunchGemm(const Gemm& gemm, cudaStream_t stream) {
  const GemmArgs& args = gemm.args;
  Kernels(args.dtype, args.column_major_b)[static_cast<int>(gemm.shape)](&gemm, stream);
}

}  // namespace jaxreduce::gpu::sm90
