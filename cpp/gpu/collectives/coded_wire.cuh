// The wire formats that encode, and how a call's options select one.
#pragma once

#include <type_traits>

#include "gpu/collectives/coded_unit.cuh"
#include "gpu/collectives/lossless.cuh"

namespace jaxreduce::gpu {

// A thread quantizes 32 values in its registers, with the code that the CPU uses. Neighbouring
// threads share a larger block.
template <class Codec>
struct PartEncoder {
  static constexpr int kTeam = Codec::Block::kValues / kUnitValues;  // the threads of a block

  __device__ static typename Codec::Part Encode(float (&values)[kUnitValues]) {
    if constexpr (kTeam == 1) {
      return Codec::Part::Encode(values);
    } else {
      return Codec::Part::Encode(values, [](uint32_t peak) {
        const uint32_t team = ((1u << kTeam) - 1) << Lane() / kTeam * kTeam;
        JR_UNROLL for (int bit = 1; bit < kTeam; bit *= 2) {
          peak = max(peak, __shfl_xor_sync(team, peak, bit));
        }
        return peak;
      });
    }
  }
};

template <class Format, class Codec>
struct Quantized : CodedUnit<Format> {
  using Unit = typename CodedUnit<Format>::Unit;
  using Packet = typename Codec::Part;

  static constexpr Geometry kGeometry = QuantizedGeometry<Codec>(sizeof(typename Format::Bits));
  // The other codecs have too much arithmetic to gain from more loads at once.
  static constexpr bool kIsLight = requires { Packet::kOffset; };
  static constexpr int kUnitDepth = kIsLight ? std::max(8 / CodedUnit<Format>::kVectors, 1) : 1;
  static constexpr int kPacketDepth = kIsLight ? 4 : 1;

  __device__ static Packet Encode(const Unit& unit) {
    float values[kUnitValues];
    CodedUnit<Format>::Widen(unit, values);
    return PartEncoder<Codec>::Encode(values);
  }

  __device__ static Unit Decode(const Packet& packet) {
    float values[kUnitValues];
    DecodeBlock<Format>(packet, values);
    return CodedUnit<Format>::Narrow(values);
  }

  __device__ static void Send(void* slot, Seat seat, const Packet& packet) {
    std::byte* scales = SendWords(static_cast<std::byte*>(slot), seat, packet.words);
    if (seat.i % kTeam == 0) StoreSlot(scales, seat.i / kTeam, packet.scale);
    if constexpr (kHasPlace) {
      StoreSlot(scales + seat.room * sizeof(packet.scale), seat.i, packet.place);
    }
  }

  __device__ static Packet Receive(const void* slot, Seat seat) {
    Packet packet;
    const std::byte* scales = ReceiveWords(static_cast<const std::byte*>(slot), seat, packet.words);
    packet.scale = LoadSlot<uint16_t>(scales, seat.i / kTeam);
    if constexpr (kHasPlace) {
      packet.place = LoadSlot<uint8_t>(scales + seat.room * sizeof(packet.scale), seat.i);
    }
    return packet;
  }

  class Sum : public BlockSum<Packet> {
   public:
    __device__ explicit Sum(const Reduction& reduction) : divisor_(reduction.divisor) {}

    __device__ Unit TakeUnit() {
      float values[kUnitValues];
      this->template Take<Format>(divisor_, values);
      return CodedUnit<Format>::Narrow(values);
    }

    __device__ Packet TakePacket() {
      float values[kUnitValues];
      this->template Take<Format>(divisor_, values);
      return PartEncoder<Codec>::Encode(values);
    }

   private:
    const Divisor& divisor_;
  };

 private:
  static constexpr int kTeam = PartEncoder<Codec>::kTeam;
  static constexpr bool kHasPlace = requires(Packet packet) { packet.place; };
};

// Returns visit(wire), for a compressed call.
template <class Visit>
auto WithCodedWire(Dtype dtype, Compression compression, Visit visit) {
  if (compression != Compression::kLossless) {
    return WithFormatAndCodec(dtype, compression, [&]<class Format, class Codec>(Format, Codec) {
      return visit(Quantized<Format, Codec>{});
    });
  }
  if (dtype == Dtype::kBFloat16) return visit(Lossless<BFloat16>{});
  if (dtype == Dtype::kFloat32) return visit(Lossless<Float32>{});
  ThrowUnsupported("lossless dtype", dtype);
}

}  // namespace jaxreduce::gpu
