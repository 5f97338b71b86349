// Ragged all-to-all. In a first round, each rank tells each peer which rows it will send it. No
// data moves to a rank until it has checked those, and none from a rank whose own are out of range.
#include <algorithm>

#include "gpu/exchanges/exchanges.h"
#include "gpu/exchanges/slices.cuh"

namespace jaxreduce::gpu {
namespace {

// A block has a thread for each slice, so a longer table takes several launches.
struct RaggedLaunch : RaggedExchange {
  int first, count;  // among each rank's slices
};

// A stream is the slices between two ranks, each rounded up to whole strips.
class RaggedSlices {
 public:
  using Call = RaggedLaunch;

  static constexpr bool kWritesToPeers = true;  // so a rank that receives much has no more work

  __device__ explicit RaggedSlices(const ExchangeParams<Call>& params)
      : params_(params), call_(params.call) {}

  __device__ bool Prepare() {
    SimpleProtocol protocol(comm(), (call_.count + 1) * sizeof(Message));
    if (!(protocol.Open() && Tell(protocol) && protocol.Exchange() && Hear(protocol))) return false;
    protocol.Close();
    return true;
  }

  __device__ void Poison() const {
    FillWithNan(call_.options, call_.output, call_.output_rows * call_.row_bytes);
  }

  __device__ PeerBuffers BuffersFor(int) const { return {call_.input, call_.output}; }

  __device__ uint32_t Longest() const { return longest_; }
  __device__ uint32_t StripsTo(int p) const { return tables().sent[(p + 1) * call_.count - 1]; }
  __device__ uint32_t StripsFrom(int p) const {
    return tables().received[(p + 1) * call_.count - 1];
  }

  __device__ Crossing Lent(int p, uint32_t strip, PeerBuffers peer) const {
    const int slice = Find(tables().sent + p * call_.count, strip);
    const int64_t entry = Entry(p, slice), row = call_.row_bytes;
    const auto [at, bytes] = plan().Locate(strip, call_.send_sizes[entry] * row);
    return {peer.output + call_.output_offsets[entry] * row + at,
            call_.input + call_.input_offsets[entry] * row + at, bytes};
  }

  __device__ Outgoing Out(int p, uint32_t strip) const {
    const Crossing crossing = Lent(p, strip, BuffersFor(p));
    return {crossing.source, crossing.bytes};
  }

  __device__ Incoming In(int p, uint32_t strip) const {
    const int slice = Find(tables().received + p * call_.count, strip);
    const auto [at, bytes] =
        plan().Locate(strip, call_.recv_sizes[Entry(p, slice)] * call_.row_bytes);
    return {call_.output + tables().offsets[p * call_.count + slice] * call_.row_bytes + at, bytes};
  }

  __device__ const StripPlan& plan() const { return params_.plan; }

 private:
  // A slice's offset and size. After a peer's last one comes the length of its longest stream.
  using Message = uint2;

  // By thread. The first two hold sizes in rows at first, and then where each slice ends in its
  // stream, in strips.
  struct Tables {
    uint32_t sent[kExchangeThreads];
    uint32_t received[kExchangeThreads];
    uint32_t offsets[kExchangeThreads];  // of the received slices
  };

  __device__ static Tables& tables() {
    __shared__ Tables shared;
    return shared;
  }

  __device__ const DeviceComm& comm() const { return params_.comm; }
  __device__ int64_t Entry(int p, int slice) const {
    return int64_t{p} * call_.slices + call_.first + slice;
  }

  // These are of the thread's own slice.
  __device__ int peer() const { return threadIdx.x / call_.count; }
  __device__ int slice() const { return threadIdx.x % call_.count; }
  __device__ bool has_slice() const { return peer() < comm().ranks; }

  __device__ bool Tell(SimpleProtocol& protocol) const {
    const int64_t entry = Entry(peer(), slice());
    const bool ok = !has_slice() || call_.IsInRange(entry);
    if (!ok) Fail(comm(), Cause::kSliceOutOfRange, comm().rank);
    if (has_slice()) {
      const uint32_t size = tables().sent[threadIdx.x] = call_.send_sizes[entry];
      const uint32_t offset = size ? call_.output_offsets[entry] : 0;
      StoreSlot(protocol.To(peer()), slice(), Message{offset, size});
    }
    if (!__syncthreads_and(ok)) return false;
    Accumulate(tables().sent);
    if (has_slice() && slice() == 0) {
      uint32_t longest = 0;
      for (int p = 0; p < comm().ranks; ++p) longest = max(longest, StripsTo(p));
      StoreSlot(protocol.To(peer()), call_.count, Message{longest, 0});
    }
    return true;
  }

  __device__ bool Hear(const SimpleProtocol& protocol) {
    Message mine = {};
    if (has_slice()) mine = LoadSlot<Message>(protocol.FromAny(peer()), slice());
    const uint32_t offset = tables().offsets[threadIdx.x] = mine.x;
    const uint32_t size = tables().received[threadIdx.x] = mine.y;
    const int lane = Lane();
    longest_ =
        WarpMax(lane < comm().ranks ? LoadSlot<Message>(protocol.FromAny(lane), call_.count).x : 0);
    __syncthreads();

    bool overlaps = false;
    _Pragma("unroll 16") for (uint32_t other = 0; other < (size ? threadIdx.x : 0); ++other) {
      const uint32_t begin = tables().offsets[other], end = begin + tables().received[other];
      overlaps |= begin < offset + size && offset < end;
    }
    const bool agrees = !has_slice() || size == call_.recv_sizes[Entry(peer(), slice())];
    if (overlaps || !agrees) {
      Fail(comm(), Failure::Of(agrees ? Cause::kSlicesOverlap : Cause::kSizesDisagree, peer(),
                               comm().rank));
    }
    if (!__syncthreads_and(agrees && !overlaps)) return false;
    Accumulate(tables().received);
    return true;
  }

  __device__ void Accumulate(uint32_t* table) const {
    uint32_t end = 0;
    const int slices = has_slice() ? slice() + 1 : 0;
    _Pragma("unroll 8") for (int before = 0; before < slices; ++before) {
      end += plan().StripsIn(table[threadIdx.x - before] * call_.row_bytes);
    }
    __syncthreads();
    table[threadIdx.x] = end;
    __syncthreads();
  }

  // Returns the slice that has a stream's `strip`, and makes that count from the slice's start.
  __device__ int Find(const uint32_t* ends, uint32_t& strip) const {
    int first = 0;
    for (int last = call_.count - 1; first < last;) {
      const int middle = (first + last) / 2;
      strip < ends[middle] ? last = middle : first = middle + 1;
    }
    strip -= first ? ends[first - 1] : 0;
    return first;
  }

  const ExchangeParams<Call>& params_;
  const Call& call_;
  uint32_t longest_ = 0;
};

template <class Wire>
using RaggedFlow = SliceFlow<RaggedSlices, Wire>;

}  // namespace

void LaunchRagged(const RaggedExchange& call, const CommShape& shape, const DeviceComm& comm,
                  Stream stream) {
  RequireAligned(call.input, call.output);
  const StripPlan plan =
      PlanStrips(call.options, {call.input_rows * call.row_bytes, shape.ranks - 1}, shape);
  const void* const lent[] = {call.output};
  const int most = kExchangeThreads / shape.ranks;
  for (int first = 0; first < call.slices; first += most) {
    const RaggedLaunch part{call, first, std::min(most, call.slices - first)};
    EnqueueExchange(FindMovingKernel<RaggedFlow>(call.options), part, plan, lent, shape, comm,
                    stream);
  }
}

}  // namespace jaxreduce::gpu
