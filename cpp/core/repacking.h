// Packs arrays into the one buffer that crosses between hosts, and unpacks that again.
// jaxreduce/_src/planning/hierarchies.py puts these steps around XLA's collectives.
//
// Row r of every array, one array after the other, makes up row order[r] of the joined values. The
// buffer, or wire, holds those values in rows of its own length. An encoded row has all its codes,
// then its scales, and then any other fields.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/codecs/registry.h"
#include "core/dtype.h"
#include "core/reduce_op.h"
#include "platform/portable.h"

namespace jaxreduce {

// Each array begins at a multiple of a call's alignment, which is a multiple of this and of a
// block.
inline constexpr int kPackAlignment = 32;

// Lengths and positions count values of `dtype`. A call with more arrays has several of these.
struct Repacking {
  static constexpr int kMostArrays = 64;

  struct Array {
    std::byte* data;
    int64_t length;  // of a row
    int64_t first;   // in a joined row
  };

  bool packs;
  Compression compression;
  Dtype dtype;  // of the arrays; kByte if they are only moved
  int value_bytes;
  Dtype wire_dtype;  // with a codec, the one in whose range the values are kept
  int terms;         // the rows of the wire that an unpacked value is the sum of
  Divisor divisor;
  Float64Sum float64;

  std::byte* wire;
  int64_t wire_length, wire_bytes;  // of a row

  const int32_t* order;
  int64_t rows, joined_length;
  int64_t width;  // the part of a joined row that these arrays and their padding take
  int count;
  Array arrays[kMostArrays];
};

namespace repacking {

template <class T, int kCount, int kAlignment = 16>
struct alignas(kAlignment) Run {
  T values[kCount];
};

// Zeros follow the first `count` values.
template <class T, int kCount>
JR_INLINE Run<T, kCount> Load(const std::byte* from, int64_t count) {
  if (count >= kCount && reinterpret_cast<uintptr_t>(from) % 16 == 0) [[likely]] {
    return *reinterpret_cast<const Run<T, kCount>*>(from);
  }
  Run<T, kCount> run;
  JR_UNROLL for (int i = 0; i < kCount; ++i) {
    run.values[i] = i < count ? reinterpret_cast<const T*>(from)[i] : 0;
  }
  return run;
}

template <class T, int kCount>
JR_INLINE void Store(std::byte* to, int64_t count, const Run<T, kCount>& run) {
  if (count >= kCount && reinterpret_cast<uintptr_t>(to) % 16 == 0) [[likely]] {
    *reinterpret_cast<Run<T, kCount>*>(to) = run;
    return;
  }
  JR_UNROLL for (int i = 0; i < kCount; ++i) {
    if (i < count) reinterpret_cast<T*>(to)[i] = run.values[i];
  }
}

// Floats are converted from and to `dtype`. Other values keep their bits.
template <class T, int kCount>
JR_INLINE void Read(Dtype dtype, const std::byte* from, int64_t count, Run<T, kCount>& run) {
  if constexpr (std::is_same_v<T, float>) {
    InFormat(dtype, [&]<class Format>(Format) {
      const auto bits = Load<typename Format::Bits, kCount>(from, count);
      JR_UNROLL for (int i = 0; i < kCount; ++i) run.values[i] = Format::Widen(bits.values[i]);
    });
  } else {
    run = Load<T, kCount>(from, count);
  }
}

template <class T, int kCount>
JR_INLINE void Write(Dtype dtype, std::byte* to, int64_t count, const Run<T, kCount>& run) {
  if constexpr (std::is_same_v<T, float>) {
    InFormat(dtype, [&]<class Format>(Format) {
      Run<typename Format::Bits, kCount> bits;
      JR_UNROLL for (int i = 0; i < kCount; ++i) bits.values[i] = Format::Round(run.values[i]);
      Store(to, count, bits);
    });
  } else {
    Store(to, count, run);
  }
}

// A wire of floats, of the bits of float64 values, or of bytes.
template <class T>
struct PlainWire {
  static constexpr int kValues = std::is_same_v<T, uint8_t> ? 32 : 8;
  using Values = Run<T, kValues>;

  static JR_INLINE void Send(const Repacking& r, std::byte* row, int64_t i, Values& run) {
    Write(r.wire_dtype, row + i * (r.wire_bytes / r.wire_length), kValues, run);
  }

  static JR_INLINE void Receive(const Repacking& r, const std::byte* row, int64_t i, Values& sum) {
    const std::byte* first = row + i * (r.wire_bytes / r.wire_length);
    Read(r.wire_dtype, first, kValues, sum);
    if constexpr (!std::is_same_v<T, uint8_t>) {
      for (int term = 1; term < r.terms; ++term) {
        Values next;
        Read(r.wire_dtype, first + term * r.wire_bytes, kValues, next);
        JR_UNROLL for (int k = 0; k < kValues; ++k) {
          sum.values[k] = Add(r, sum.values[k], next.values[k]);
        }
      }
      Divide(r, sum.values);
    }
  }

 private:
  static JR_INLINE float Add(const Repacking&, float a, float b) { return a + b; }

  static JR_INLINE uint64_t Add(const Repacking& r, uint64_t a, uint64_t b) {
    return r.float64.Add(a, b);
  }

  static JR_INLINE void Divide(const Repacking& r, float* sums) { r.divisor.Apply(sums, kValues); }

  static JR_INLINE void Divide(const Repacking& r, uint64_t* sums) {
    JR_UNROLL for (int k = 0; k < kValues; ++k) sums[k] = r.float64.Finish(sums[k]);
  }
};

// `Packet` is the codec's block, or a GPU thread's part of it. `Encoder` has its Encode(values).
template <class Codec, class Packet, class Encoder = Packet>
struct CodedWire {
  static constexpr int kValues = Packet::kValues;
  using Values = Run<float, kValues>;

  static JR_INLINE void Send(const Repacking& r, std::byte* row, int64_t i, Values& run) {
    const Packet packet = Encoder::Encode(run.values);
    const Fields at(r, row, i);
    Words words;
    JR_UNROLL for (int k = 0; k < kWords; ++k) words.values[k] = packet.words[k];
    *at.words = words;
    if (i % kBlock == 0) *at.scale = packet.scale;
    if constexpr (kHasPlace) *at.place = packet.place;
  }

  static JR_INLINE void Receive(const Repacking& r, std::byte* row, int64_t i, Values& run) {
    if (r.terms == 1) {
      const Packet packet = PacketAt(r, row, i);
      return InFormat(r.wire_dtype,
                      [&]<class Format>(Format) { DecodeBlock<Format>(packet, run.values); });
    }
    BlockSum<Packet> sum;
    for (int term = 0; term < r.terms; ++term) sum.Add(PacketAt(r, row + term * r.wire_bytes, i));
    InFormat(r.wire_dtype,
             [&]<class Format>(Format) { sum.template Take<Format>(r.divisor, run.values); });
  }

 private:
  static constexpr int kBlock = Codec::Block::kValues, kWords = sizeof(Packet::words) / 4;
  static constexpr bool kHasPlace = requires(Packet packet) { packet.place; };
  using Words = Run<uint32_t, kWords, kWords % 4 ? 8 : 16>;

  struct Fields {
    JR_INLINE Fields(const Repacking& r, std::byte* row, int64_t i) {
      auto* codes = reinterpret_cast<Words*>(row);
      auto* scales = reinterpret_cast<uint16_t*>(codes + r.wire_length / kValues);
      auto* places = reinterpret_cast<uint8_t*>(scales + r.wire_length / kBlock);
      words = codes + i / kValues, scale = scales + i / kBlock, place = places + i / kBlock;
    }

    Words* words;
    uint16_t* scale;
    uint8_t* place;
  };

  static JR_INLINE Packet PacketAt(const Repacking& r, std::byte* row, int64_t i) {
    const Fields at(r, row, i);
    const Words words = *at.words;
    Packet packet;
    JR_UNROLL for (int k = 0; k < kWords; ++k) packet.words[k] = words.values[k];
    packet.scale = *at.scale;
    if constexpr (kHasPlace) packet.place = *at.place;
    return packet;
  }
};

template <class Wire>
JR_INLINE int64_t UnitsOf(const Repacking& r) {
  return r.rows * (r.width / Wire::kValues);
}

// A unit is Wire::kValues values. They all belong to one array, or to the padding after it.
template <class Wire>
JR_INLINE void RepackUnit(const Repacking& r, int64_t unit) {
  const int64_t row = unit * Wire::kValues / r.width;
  const int64_t column = unit * Wire::kValues - row * r.width + r.arrays[0].first;
  int found = 0;
  JR_UNROLL for (int step = Repacking::kMostArrays / 2; step > 0; step /= 2) {
    if (found + step < r.count && r.arrays[found + step].first <= column) found += step;
  }
  const Repacking::Array& array = r.arrays[found];
  const int64_t count = array.first + array.length - column;
  std::byte* values = array.data + (row * array.length + column - array.first) * r.value_bytes;

  const int64_t position = r.order[row] * r.joined_length + column;
  std::byte* wire_row = r.wire + position / r.wire_length * r.wire_bytes;
  typename Wire::Values run;
  if (r.packs) {
    Read(r.dtype, values, count, run);
    Wire::Send(r, wire_row, position % r.wire_length, run);
  } else if (count > 0) {
    Wire::Receive(r, wire_row, position % r.wire_length, run);
    Write(r.dtype, values, count, run);
  }
}

// Calls visit(wire). `Coded` makes the wire of a codec.
template <template <class> class Coded, class Visit>
auto WithWire(const Repacking& r, Visit visit) {
  if (r.compression != Compression::kNone) {
    return WithCodec(r.compression, [&]<class Codec>(Codec) { return visit(Coded<Codec>{}); });
  }
  if (r.dtype == Dtype::kByte) return visit(PlainWire<uint8_t>{});
  return r.dtype == Dtype::kFloat64 ? visit(PlainWire<uint64_t>{}) : visit(PlainWire<float>{});
}

}  // namespace repacking
}  // namespace jaxreduce
