#include "gpu/fused/collective_matmul.h"

#include <algorithm>

#include "gpu/collectives/control.h"
#include "gpu/collectives/launch.h"
#include "gpu/fused/rate_limit.h"

namespace jaxreduce::gpu {
namespace {

using sm90::Gemm;

struct Overlapped {
  Plan transfer;
  Gemm gemm;
};

int TransferBlocks(const CommShape& comm, SmShares sms) {
  if (sms.transfer > comm.layout.blocks) {
    throw Error("JAXREDUCE_MATMUL_TRANSFER_SMS is ", sms.transfer,
                ", and this group's kernels can use ", comm.layout.blocks, " SMs");
  }
  // On a whole GPU, an eighth of the SMs fills NVLink. On a share of one, two blocks are the fewest
  // that keep the GEMM's pairs of SMs intact.
  return sms.transfer ? sms.transfer : std::min(comm.sms >= 64 ? 16 : 2, comm.layout.blocks);
}

// The last word of the scratch memory is no worker's count.
uint32_t* NoClaimsYet(uint32_t* counts, Stream stream) {
  uint32_t* claims = counts + kMaxProgressCounts - 1;
  LaunchSetWord(claims, 0, stream);
  return claims;
}

Overlapped PlanBoth(const CommShape& comm, int rank, const GemmArgs& args,
                    const Collective& collective, SmShares sms, RowOrder order) {
  if (args.m % (comm.ranks * kChunkRowMultiple) != 0) {
    throw Error("a matmul's ", args.m, " rows don't make whole tiles for each rank");
  }
  Plan transfer = MakeOverlappedPlan(collective, comm, TransferBlocks(comm, sms));
  Gemm gemm = PlanMatmul(args, sms.LeftForGemm(comm.sms, transfer.blocks), kChunkRowMultiple);
  gemm.scheduler.order = order;
  gemm.scheduler.first = rank;
  gemm.scheduler.chunks = comm.ranks;
  ShortenRounds(transfer, gemm);
  return {transfer, gemm};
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
                          .operation = Operation::kAllGather};
  auto [transfer, gemm] =
      PlanBoth(comm, device_comm.rank, args, gather, options.sms, RowOrder::kOwnFirst);
  gemm.scheduler.band = std::clamp(gemm.scheduler.chunk_rows() / 2, 1, kWidestBand / 2);
  gemm.gathering = {.progress = {counts, transfer.blocks * transfer.thread_groups},
                    .own_chunk = chunk,
                    .item_bytes = static_cast<int>(transfer.tile * kVectorBytes)};
  gemm.claims = NoClaimsYet(counts, stream);
  Launch(gather, transfer, device_comm, chunk, const_cast<void*>(args.a), stream,
         {.progress = gemm.gathering.progress, .rate_limit = GatherRateLimit(transfer, gemm)});
  sm90::LaunchGemm(gemm, stream);
  // These clusters start when the gather has ended, on the SMs that it leaves.
  const int all_clusters = std::min(options.sms.LeftForGemm(comm.sms) / 2, gemm.scheduler.items());
  gemm.clusters = all_clusters - gemm.clusters;
  if (gemm.clusters > 0) sm90::LaunchGemm(gemm, stream);
}

void LaunchMatmulReduceScatter(const CommShape& comm, const DeviceComm& device_comm,
                               const GemmArgs& args, const OverlapOptions& options, void* chunk,
                               uint32_t* counts, Stream stream) {
  const Collective scatter{.dtype = args.dtype,
                           .count = int64_t{args.m} * args.n,
                           .method = options.method,
                           .compression = options.compression,
                           .operation = Operation::kReduceScatter};
  auto [transfer, gemm] =
      PlanBoth(comm, device_comm.rank, args, scatter, options.sms, RowOrder::kInterleaved);
  // No computation hides the transfer of the last band, so a band is one row of tiles from each
  // chunk.
  gemm.scheduler.band = CeilDiv(comm.ranks, 2);
  gemm.departure = {counts, 2 * gemm.clusters};
  gemm.claims = NoClaimsYet(counts, stream);
  sm90::LaunchGemm(gemm, stream);
  Launch(scatter, transfer, device_comm, args.d, chunk, stream,
         {gemm.departure, ScatterRateLimit(transfer, gemm), gemm.scheduler,
          transfer.chunks.length / gemm.scheduler.chunk_rows()});
}

}  // namespace jaxreduce::gpu
