// Exactly one rank has the row of each choice. So the senders fill one stream together, with a
// packet for each choice at every position.
#include "gpu/exchanges/exchanges.h"
#include "gpu/exchanges/tokens.cuh"

namespace jaxreduce::gpu {
namespace {

template <class WireFormat>
class CombineFlow : public TokenFlow {
 public:
  using Wire = WireFormat;
  using TokenFlow::TokenFlow;

  __device__ bool Prepare() const { return CheckRouting(); }

  __device__ void Poison() const {
    FillWithNan(call_.options, call_.output, call_.tokens * call_.row_bytes);
  }

  __device__ uint32_t Strips(int p) const { return p == rank() ? Longest() : 0; }

  __device__ void Move(int, uint32_t strip, const PeerBuffers* peers) const {
    const Part part = PartAt(strip);
    auto find = [&](int, int owner, int32_t row) { return peers[owner].input + Offset(row, part); };
    Sum(part, find, [](const std::byte* source, uint32_t i) { return Wire::Load(source, i); });
  }

  __device__ void Send(int p, uint32_t strip, std::byte* packets) const {
    const Part part = PartAt(strip);
    ForEachRow(p, part.token, rank(), [&](int k, int32_t row) {
      Strip<Wire>(plan(), part.bytes)
          .Load(call_.input + Offset(row, part))
          .Send(packets + k * plan().packet_bytes);
    });
  }

  // `packets` are those that this rank sent to itself. With host memory they are not where its
  // peers' are.
  __device__ void Receive(int p, uint32_t strip, const std::byte* packets) const {
    if (p != rank()) return;
    const std::byte* of_peers = params_.comm.own_workspace + (packets - params_.comm.workspaces[p]);
    auto find = [&](int k, int owner, int32_t) {
      return (owner == p ? packets : of_peers) + k * plan().packet_bytes;
    };
    const Part part = PartAt(strip);
    Sum(part, find, [&](const std::byte* packet, uint32_t i) {
      const uint32_t room = plan().strip_bytes() / sizeof(Unit);
      return Wire::Receive(packet, {room, i, LanesAt(i, part.bytes / sizeof(Unit))});
    });
  }

 private:
  using Unit = typename Wire::Unit;

  // A thread has the loads of this many units in flight, for each of this many choices.
  static constexpr int kUnits = Wire::kIsCoded ? 1 : 2, kChoices = Wire::kIsCoded ? 1 : 8;

  // find(k, owner, row) says where a choice's strip is, and load(there, i) gives a packet of it.
  template <class Find, class Load>
  __device__ void Sum(Part part, Find find, Load load) const {
    const int32_t* places = call_.PlacesOf(rank(), part.token);
    const uint32_t size = part.bytes / sizeof(Unit), capacity = call_.capacity;
    _Pragma("unroll 1") for (uint32_t first = Lane(); first < size; first += kUnits * kWarp) {
      float sums[kUnits][Wire::kValues] = {};
      _Pragma("unroll 1") for (int base = 0; base < call_.top_k; base += kChoices) {
        typename Wire::Packet packets[kChoices][kUnits] = {};
        bool exists[kChoices];
        JR_UNROLL for (int c = 0; c < kChoices; ++c) {
          const uint32_t place = base + c < call_.top_k ? places[base + c] : kNowhere;
          if (!(exists[c] = place < params_.comm.ranks * capacity)) continue;
          const std::byte* source = find(base + c, place / capacity, place % capacity);
          JR_UNROLL for (int u = 0; u < kUnits; ++u) {
            if (first + u * kWarp < size) packets[c][u] = load(source, first + u * kWarp);
          }
        }
        JR_UNROLL for (int c = 0; c < kChoices; ++c) {
          if (!exists[c]) continue;
          const float weight = call_.Weight(part.token, base + c);
          JR_UNROLL for (int u = 0; u < kUnits; ++u) {
            Add(sums[u], weight, Wire::Decode(packets[c][u]));
          }
        }
      }
      JR_UNROLL for (int u = 0; u < kUnits; ++u) {
        const uint32_t i = first + u * kWarp;
        if (i >= size) break;
        Wire::Store(call_.output + Offset(part.token, part), i, LanesAt(i, size),
                    Wire::Narrow(sums[u]));
      }
    }
  }

  __device__ static void Add(float (&sums)[Wire::kValues], float weight, const Unit& unit) {
    float values[Wire::kValues];
    Wire::Widen(unit, values);
    JR_UNROLL for (int i = 0; i < Wire::kValues; ++i) {
      sums[i] = __fadd_rn(sums[i], __fmul_rn(weight, values[i]));
    }
  }
};

ExchangeKernel<TokenExchange> FindCombineKernel(const ExchangeOptions& options) {
  auto kernel = []<class Wire>(Wire) -> ExchangeKernel<TokenExchange> {
    return &kKernel<Exchange<CombineFlow<Wire>>>;
  };
  if (options.compression != Compression::kNone) {
    return WithCodedWire(options.dtype, options.compression, kernel);
  }
  return WithFormat(options.dtype, [&]<class Format>(Format) { return kernel(Plain<Format>{}); });
}

}  // namespace

void LaunchCombine(const TokenExchange& call, const CommShape& shape, const DeviceComm& comm,
                   Stream stream) {
  const Traffic traffic{call.tokens * call.row_bytes, call.top_k, call.top_k};
  EnqueueTokens(FindCombineKernel(call.options), call, traffic, shape, comm, stream);
}

}  // namespace jaxreduce::gpu
