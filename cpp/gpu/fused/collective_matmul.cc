#include "gpu/fused/collective_matmul.h"

#include <algorithm>

#include "gpu/collectives/control.h"
#include "gpu/collectives/launch.h"
#include "gpu/fused/rate_limit.h"

namespace jaxreduce::gpu {
namespace {

using sm90::Gemm;

static_assert(kCodedRunMultiple == kWarp * kUnitValues);

struct Overlapped {
  Plan transfer;
  Gemm gemm;
  int64_t run, row_units;  // in units; see Overlap
};

// PCIe can be slower than any rate that follows from the GEMM, and a codec slows itself down.
bool FloodsTheLink(const Collective& c) {
  return c.method.over_pcie && c.compression == Compression::kNone;
}

int TransferBlocks(const CommShape& comm, const GemmArgs& args, const Collective& c, SmShares sms) {
  if (sms.transfer > comm.layout.blocks) {
    throw Error("JAXREDUCE_MATMUL_TRANSFER_SMS is ", sms.transfer,
                ", and this group's kernels can use ", comm.layout.blocks, " SMs");
  }
  if (sms.transfer) return sms.transfer;
  // On a whole GPU, an eighth of the SMs fills NVLink. Four nearly fill PCIe, which is enough
  // unless the GEMM is short. On a share of a GPU, two blocks are the fewest that keep the GEMM's
  // pairs of SMs intact.
  constexpr double kPcieBytesPerCycle = 9;
  const double sent = c.bytes() * (1 - 1.0 / comm.ranks) * (c.traits().is_chunked() ? 1 : 2);
  const double cycles = 1.0 * args.m * args.n * args.k / kProductsPerCycle / comm.sms;
  const bool has_time = FloodsTheLink(c) && cycles > 0.6 * sent / kPcieBytesPerCycle;
  return std::min(comm.sms < 64 ? 2 : has_time ? 4 : 16, comm.layout.blocks);
}

RateLimit OnLinkOf(const Collective& c, RateLimit limit) {
  limit.awaits_stores = FloodsTheLink(c);
  return limit;
}

// The last word of the scratch memory is no worker's count.
uint32_t* NoClaimsYet(uint32_t* counts, Stream stream) {
  uint32_t* claims = counts + kMaxProgressCounts - 1;
  LaunchSetWord(claims, 0, stream);
  return claims;
}

// `width` is that of the matrix which travels.
Overlapped PlanBoth(const CommShape& comm, const GemmArgs& args, const Collective& collective,
                    const OverlapOptions& options, int64_t width) {
  const int64_t run = options.run ? options.run : collective.count / comm.ranks;
  const int64_t tile_row = kChunkRowMultiple * width;
  const int unit = GeometryOf(collective).unit_bytes / SizeOf(args.dtype);
  const int step = collective.compression == Compression::kNone ? kRunMultiple : kCodedRunMultiple;
  const bool by_rows = run % tile_row == 0;
  if (run <= 0 || run % step || collective.count % (run * comm.ranks) ||
      !(by_rows || width % (run * comm.ranks) == 0)) {
    throw Error("a matmul's ", args.m, " x ", width, " values can't travel in runs of ", run);
  }
  Plan transfer =
      MakeOverlappedPlan(collective, comm, TransferBlocks(comm, args, collective, options.sms));
  Gemm gemm =
      PlanMatmul(args, options.sms.LeftForGemm(comm.sms, transfer.blocks), kChunkRowMultiple);
  gemm.scheduler.order = RowOrder::kInterleaved;
  if (by_rows) {
    gemm.scheduler.chunks = comm.ranks;
    gemm.scheduler.run = run / tile_row;
  }
  ShortenRounds(transfer, gemm);
  return {transfer, gemm, run / unit, tile_row / (by_rows ? 1 : comm.ranks) / unit};
}

// No computation hides the transfer of a sum's last band or of a gather's first, so it is narrow.
int NarrowBand(const TileScheduler& scheduler) {
  return std::max<int>(CeilDiv(scheduler.chunks, 2),
                       std::min(scheduler.pairs() / 8, kWidestBand / 2));
}

}  // namespace

int SmShares::LeftForGemm(int sms, int moving) const {
  const int left = sms - moving - spare;
  if (left < 2 && (transfer || spare)) {
    throw Error(
        "JAXREDUCE_MATMUL_TRANSFER_SMS and JAXREDUCE_MATMUL_SPARE_SMS leave a matmul fewer ",
        "than 2 of its rank's ", sms, " SMs");
  }
  return left;
}

void LaunchAllGatherMatmul(const CommShape& comm, const DeviceComm& device_comm,
                           const GemmArgs& args, const OverlapOptions& options, const void* chunk,
                           uint32_t* counts, Stream stream) {
  const Collective gather{.dtype = args.dtype,
                          .count = int64_t{args.m} * args.k,
                          .method = options.method,
                          .compression = options.compression,
                          .operation = Operation::kAllGather};
  auto [transfer, gemm, run, row_units] = PlanBoth(comm, args, gather, options, args.k);
  TileScheduler& scheduler = gemm.scheduler;
  gemm.gathering = {.progress = {counts, transfer.blocks * transfer.thread_groups},
                    .own_chunk = nullptr,
                    .row_units = row_units,
                    .item_units = static_cast<int>(transfer.tile)};
  scheduler.band = NarrowBand(scheduler);
  if (scheduler.chunks > 1 && options.compression == Compression::kNone) {  // a codec changes it
    gemm.gathering.own_chunk = chunk;
    scheduler.order = RowOrder::kOwnFirst;
    scheduler.first = device_comm.rank;
    scheduler.band = std::clamp(scheduler.chunk_rows() / 2, 1, kWidestBand / 2);
  }
  gemm.claims = NoClaimsYet(counts, stream);
  Launch(gather, transfer, device_comm, chunk, const_cast<void*>(args.a), stream,
         {.progress = gemm.gathering.progress,
          .rate_limit = OnLinkOf(gather, GatherRateLimit(transfer, gemm))},
         run);
  sm90::LaunchGemm(gemm, stream);
  // These clusters start when the gather has ended, on the SMs that it leaves.
  const int all_clusters = std::min(options.sms.LeftForGemm(comm.sms) / 2, gemm.scheduler.items());
  gemm.clusters = all_clusters - gemm.clusters;
  if (gemm.clusters > 0) sm90::LaunchGemm(gemm, stream);
}

void LaunchMatmulSum(Operation operation, const CommShape& comm, const DeviceComm& device_comm,
                     const GemmArgs& args, const OverlapOptions& options, void* sum,
                     uint32_t* counts, Stream stream) {
  const Collective collective{.dtype = args.dtype,
                              .count = int64_t{args.m} * args.n,
                              .method = options.method,
                              .compression = options.compression,
                              .operation = operation};
  auto [transfer, gemm, run, row_units] = PlanBoth(comm, args, collective, options, args.n);
  gemm.scheduler.band = NarrowBand(gemm.scheduler);
  gemm.departure = {counts, 2 * gemm.clusters};
  gemm.claims = NoClaimsYet(counts, stream);
  sm90::LaunchGemm(gemm, stream);
  Launch(collective, transfer, device_comm, args.d, sum, stream,
         {gemm.departure, OnLinkOf(collective, SumRateLimit(operation, transfer, gemm)),
          gemm.scheduler, row_units},
         run);
}

}  // namespace jaxreduce::gpu
