#include "ffi/gpu/matmul.h"

#include "ffi/gpu/call_site.h"
#include "gpu/fused/collective_matmul.h"
#include "gpu/gemm/async_input.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {
namespace {

using Words = ffi::Buffer<ffi::U32>;

// XLA lays A and B out as the attributes say. If B is FP8, it is given transposed.
GemmArgs DecodeGemm(const ffi::Dictionary& attributes, const Buffer& a, const Buffer& b,
                    const Buffer& d) {
  const Dtype dtype = DecodeDtype(d.element_type());
  const bool column_major_a =
      attributes.contains("column_major_a") && Attribute<bool>(attributes, "column_major_a");
  const int64_t n = d.dimensions().size() ? d.dimensions().back() : 0;
  const int64_t m = n ? d.element_count() / n : 0, k = m ? a.size_bytes() / 2 / m : 0;
  if (dtype == Dtype::kFloat32 || k == 0 || k % 8 || n % 8 || (column_major_a && m % 8) ||
      std::max({m, n, k}) > INT32_MAX || static_cast<int64_t>(a.size_bytes()) != 2 * m * k ||
      static_cast<int64_t>(b.size_bytes()) != 2 * k * n) {
    throw Error("the matmul kernel can't tile m = ", m, ", k = ", k, ", n = ", n);
  }
  RequireAligned(a.untyped_data(), b.untyped_data(), d.untyped_data());
  return {dtype,
          static_cast<int>(m),
          static_cast<int>(n),
          static_cast<int>(k),
          Attribute<bool>(attributes, "column_major_b"),
          a.untyped_data(),
          b.untyped_data(),
          d.untyped_data(),
          /*row_scales=*/nullptr,
          /*column_scales=*/nullptr,
          column_major_a};
}

// After A and B come the scales of the rows and the columns, if they are FP8, and then the
// prologue's result.
GemmArgs WithScales(GemmArgs args, const Buffer& b, ffi::RemainingArgs rest) {
  if (b.element_type() != ffi::F8E4M3FN) return args;
  if (rest.size() < 2 || !args.column_major_b) {
    throw Error("an FP8 matmul takes scales, and B by columns");
  }
  const Buffer rows = rest.get<Buffer>(0).value(), columns = rest.get<Buffer>(1).value();
  Require(rows, ffi::F32, args.m);
  Require(columns, ffi::F32, args.n);
  args.row_scales = static_cast<const float*>(rows.untyped_data());
  args.column_scales = static_cast<const float*>(columns.untyped_data());
  RequireAligned(args.column_scales);
  return args;
}

uint32_t* DecodeCounts(const Words& counts) {
  if (counts.element_count() < kMaxProgressCounts) throw Error("a matmul lacks scratch memory");
  return counts.typed_data();
}

// The attribute `run` counts values of `traveling`.
OverlapOptions DecodeOverlap(const GpuCallSite& site, const ffi::Dictionary& attributes,
                             const Buffer& traveling) {
  const int64_t bytes =
      Attribute<int64_t>(attributes, "run") * ffi::ByteWidth(traveling.element_type());
  return {DecodeMethod(attributes), DecodeCompression(attributes), site.matmul_sms, bytes / 2};
}

void RequireTimes(int factor, const Buffer& part, const Buffer& whole) {
  Require(whole, part.element_type(), factor * part.element_count());
}

ffi::Error AllGatherMatmul(GpuCallSite* site, ffi::RunId run, int32_t device,
                           ffi::Dictionary attributes, Stream stream, Buffer chunk, Buffer b,
                           ffi::RemainingArgs rest, Result d, Result gathered,
                           ffi::Result<Words> counts) {
  const TraceRange range("jaxreduce_all_gather_matmul");
  auto launch = [&](const CommShape& shape, const DeviceComm& comm) {
    RequireSm90(device);
    RequireTimes(shape.ranks, chunk, *gathered);
    LaunchAllGatherMatmul(shape, comm,
                          WithScales(DecodeGemm(attributes, *gathered, b, *d), b, rest),
                          DecodeOverlap(*site, attributes, chunk), chunk.untyped_data(),
                          DecodeCounts(*counts), stream);
  };
  return LaunchOnRank(*site, run, device, stream, launch);
}

template <Operation kOperation>
ffi::Error MatmulSum(GpuCallSite* site, ffi::RunId run, int32_t device, ffi::Dictionary attributes,
                     Stream stream, Buffer a, Buffer b, ffi::RemainingArgs rest, Result sum,
                     Result d, ffi::Result<Words> counts) {
  const TraceRange range(kOperation == Operation::kAllReduce ? "jaxreduce_matmul_all_reduce"
                                                             : "jaxreduce_matmul_reduce_scatter");
  auto launch = [&](const CommShape& shape, const DeviceComm& comm) {
    RequireSm90(device);
    RequireTimes(TraitsOf(kOperation).is_chunked() ? shape.ranks : 1, *sum, *d);
    LaunchMatmulSum(kOperation, shape, comm, WithScales(DecodeGemm(attributes, a, b, *d), b, rest),
                    DecodeOverlap(*site, attributes, *d), sum->untyped_data(),
                    DecodeCounts(*counts), stream);
  };
  return LaunchOnRank(*site, run, device, stream, launch);
}

// These two stay out of graphs, so that every call can raise an earlier one's failure.
ffi::Error AsyncInputMatmul(GpuCallSite* site, ffi::RunId, int32_t device,
                            ffi::Dictionary attributes, Stream stream, Buffer a, Buffer b,
                            Words signals, Result d) {
  const TraceRange range("jaxreduce_async_input_matmul");
  return Guard([&] {
    ThrowIfChunkWasLate();
    const int gpu = RequireSm90(device);
    const GemmArgs args = DecodeGemm(attributes, a, b, *d);
    const int chunk_rows = args.m / signals.element_count();
    sm90::LaunchGemm(
        PlanAsyncInputMatmul(args, DescribeSignals(signals.typed_data(), chunk_rows, site->timeout),
                             Attribute<int32_t>(attributes, "pivot"),
                             site->matmul_sms.LeftForGemm(SmCount(gpu))),
        stream);
  });
}

ffi::Error CopyWhenRaised(GpuCallSite* site, ffi::RunId, int32_t, ffi::Dictionary, Stream stream,
                          Buffer input, Words signals, Result output) {
  const TraceRange range("jaxreduce_copy_when_raised");
  return Guard([&] {
    ThrowIfChunkWasLate();
    RequireAligned(input.untyped_data());
    LaunchCopyWhenRaised(DescribeSignals(signals.typed_data(), 0, site->timeout),
                         signals.element_count(), input.untyped_data(), output->untyped_data(),
                         input.size_bytes(), stream);
  });
}

auto BindCollectiveMatmul() {
  return WithBuffers<0, 2>(BindStream().Arg<Buffer>().Arg<Buffer>().RemainingArgs()).Ret<Words>();
}

XLA_FFI_DEFINE_HANDLER(kAllGatherMatmul, AllGatherMatmul, BindCollectiveMatmul(), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kMatmulReduceScatter, MatmulSum<Operation::kReduceScatter>,
                       BindCollectiveMatmul(), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kMatmulAllReduce, MatmulSum<Operation::kAllReduce>, BindCollectiveMatmul(),
                       {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kAsyncInputMatmul, AsyncInputMatmul,
                       BindStream().Arg<Buffer>().Arg<Buffer>().Arg<Words>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kCopyWhenRaised, CopyWhenRaised,
                       BindStream().Arg<Buffer>().Arg<Words>().Ret<Buffer>());

}  // namespace

int RequireSm90(int ordinal) {
  const int gpu = GpuOfOrdinal(ordinal);
  if (!IsSm90(gpu)) throw Error("a program with sm_90 matmuls runs on another kind of GPU");
  return gpu;
}

void AddMatmuls(std::vector<Target>& targets) {
  targets.insert(targets.end(), {{"jaxreduce_all_gather_matmul", kAllGatherMatmul},
                                 {"jaxreduce_matmul_reduce_scatter", kMatmulReduceScatter},
                                 {"jaxreduce_matmul_all_reduce", kMatmulAllReduce},
                                 {"jaxreduce_async_input_matmul", kAsyncInputMatmul},
                                 {"jaxreduce_copy_when_raised", kCopyWhenRaised}});
}

}  // namespace jaxreduce::gpu
