// jaxreduce/_src/passes/hlo/early/small/calls.py writes these attributes. Its tables refer to a
// buffer by its number among the results and then the operands.
#include "ffi/gpu/fused_sum.h"

#include <array>

#include "ffi/gpu/call_site.h"
#include "ffi/gpu/matmul.h"
#include "gpu/fused/fused_sum.h"

namespace jaxreduce::gpu {
namespace {

// The attribute has the table's rows one after the other.
template <size_t kColumns>
auto DecodeTable(const ffi::Dictionary& step, std::string_view name, size_t most_rows) {
  const auto entries = Attribute<ffi::Span<const int32_t>>(step, name);
  if (entries.size() % kColumns || entries.size() > most_rows * kColumns) {
    throw Error("a native call has ", entries.size(), " entries in its table '", name, "'");
  }
  std::vector<std::array<int32_t, kColumns>> table(entries.size() / kColumns);
  for (size_t i = 0; i < entries.size(); ++i) table[i / kColumns][i % kColumns] = entries[i];
  return table;
}

class StepDecoder {
 public:
  StepDecoder(ffi::RemainingArgs operands, ffi::RemainingRets results) {
    for (size_t i = 0; i < results.size(); ++i) buffers_.push_back(**results.get<Buffer>(i));
    for (size_t i = 0; i < operands.size(); ++i) buffers_.push_back(*operands.get<Buffer>(i));
  }

  SkinnyMatmul Matmul(const ffi::Dictionary& step) const {
    const Buffer& parts = At(Attribute<int32_t>(step, "parts"));
    const auto lengths = parts.dimensions();
    const auto terms = DecodeTable<3>(step, "terms", kMaxWeights);
    if (lengths.size() != 3 || lengths[1] > kMaxSkinnyRows || terms.empty()) {
      throw Error("a skinny matmul has up to ", kMaxSkinnyRows, " rows, and a result in parts");
    }
    const ffi::DataType x_type = At(terms[0][0]).element_type();
    const bool has_int8 = At(terms[0][1]).element_type() == ffi::S8;
    const int m = lengths[1], k = At(terms[0][0]).element_count() / m;
    SkinnyMatmul matmul{DecodeDtype(x_type), has_int8, m, k, 0, static_cast<int>(lengths[0])};
    for (auto* term = matmul.terms; const auto [x, stack, layer] : terms) {
      const Weights weights = WeightsAt(stack, layer);
      const int columns = At(stack).element_count() / weights.layers / k;
      if (matmul.dtype == Dtype::kFloat32 || k % 8 || columns % (has_int8 ? 16 : 8) ||
          matmul.splits > CeilDiv(k, kSkinnyDepth)) {
        throw Error("a skinny matmul can't take ", k, " x ", columns, " weights for ", x_type);
      }
      Require(At(x), x_type, m * k);
      Require(At(stack), has_int8 ? ffi::S8 : x_type, int64_t{k} * columns * weights.layers);
      *term++ = {Data(At(x)), weights, columns};
      matmul.n += columns;
    }
    Require(parts, ffi::F32, int64_t{matmul.splits} * m * matmul.n);
    matmul.parts = reinterpret_cast<float*>(Data(parts));
    return matmul;
  }

  RowStep Rows(const ffi::Dictionary& step) const {
    RowStep decoded{{.rows = Attribute<int32_t>(step, "rows"),
                     .width = Attribute<int32_t>(step, "width"),
                     .length_before_sum = Attribute<int32_t>(step, "length_before_sum"),
                     .sum_type = static_cast<RowType>(Attribute<int32_t>(step, "sum_type"))}};
    RowProgram& program = decoded.program;
    for (RowArray* array = program.arrays;
         const auto& fields : DecodeTable<5>(step, "arrays", kMaxRowArrays)) {
      *array++ = ArrayOf(program, fields);
    }
    for (float* scalar = program.scalars;
         const auto [bits] : DecodeTable<1>(step, "scalars", kRowScalars)) {
      *scalar++ = BitCast<float>(bits);
    }
    for (const auto& words : DecodeTable<3>(step, "code", kMaxRowInstructions)) {
      program.code[program.length++] = BitCast<RowInstruction>(words);
    }
    Weights* upcoming = decoded.upcoming;
    for (const auto [stack, layer] : DecodeTable<2>(step, "upcoming", kMaxWeights)) {
      *upcoming++ = WeightsAt(stack, layer);
    }
    return decoded;
  }

 private:
  const Buffer& At(int number) const { return buffers_.at(number); }

  static std::byte* Data(const Buffer& buffer) {
    RequireAligned(buffer.untyped_data());
    return static_cast<std::byte*>(buffer.untyped_data());
  }

  // A `layer` of -1 means that the buffer is not a stack.
  Weights WeightsAt(int stack, int layer) const {
    const int64_t bytes = At(stack).size_bytes();
    if (layer < 0) return {Data(At(stack)), bytes, 1, nullptr};
    Require(At(layer), ffi::S32, 1);
    const int layers = At(stack).dimensions().front();
    return {Data(At(stack)), bytes / layers, layers,
            static_cast<const int32_t*>(At(layer).untyped_data())};
  }

  RowArray ArrayOf(const RowProgram& program, const std::array<int32_t, 5>& fields) const {
    const auto [number, first, row_stride, length, parts] = fields;
    const Buffer& buffer = At(number);
    const int64_t part_stride = buffer.element_count() / parts;
    if (first + (program.rows - 1) * row_stride + length > part_stride) {
      throw Error("a native call's rows do not fit in their buffer");
    }
    const ffi::DataType type = buffer.element_type();
    return {static_cast<std::byte*>(length > 1 ? Data(buffer) : buffer.untyped_data()) +
                first * ffi::ByteWidth(type),
            type == ffi::F8E4M3FN ? RowType::kE4M3Fn : static_cast<RowType>(DecodeDtype(type)),
            parts, static_cast<int>(part_stride), row_stride};
  }

  std::vector<Buffer> buffers_;
};

ffi::Error FusedAllReduce(GpuCallSite* site, ffi::RunId run, int32_t device,
                          ffi::Dictionary attributes, Stream stream, ffi::RemainingArgs operands,
                          ffi::RemainingRets results) {
  const TraceRange range("jaxreduce_fused_all_reduce");
  auto launch = [&](const CommShape& shape, const DeviceComm& comm) {
    const StepDecoder decoder(operands, results);
    auto step = [&](std::string_view name) { return Attribute<ffi::Dictionary>(attributes, name); };
    FusedSum call{.sum = decoder.Rows(step("sum"))};
    const RowProgram& program = call.sum.program;
    call.collective = {.dtype = static_cast<Dtype>(program.sum_type),
                       .count = int64_t{program.rows} * program.width,
                       .method = DecodeMethod(attributes)};
    if (attributes.contains("before")) call.before = decoder.Matmul(step("before"));
    if (attributes.contains("after")) call.after = decoder.Matmul(step("after"));
    if (attributes.contains("activation")) call.activation = decoder.Rows(step("activation"));
    if (call.before || call.after) RequireSm90(device);
    const int gpu = GpuOfOrdinal(device);
    call.matmul_sms = site->matmul_sms.LeftForGemm(SmCount(gpu));
    LaunchFusedSum(call, gpu, shape, comm, stream);
  };
  return LaunchOnRank(*site, run, device, stream, launch);
}

ffi::Error MatmulAlone(GpuCallSite*, ffi::RunId, int32_t device, ffi::Dictionary attributes,
                       Stream stream, ffi::RemainingArgs operands, ffi::RemainingRets results) {
  const TraceRange range("jaxreduce_skinny_matmul");
  return Guard([&] {
    const SkinnyMatmul matmul = StepDecoder(operands, results).Matmul(attributes);
    LaunchSkinnyMatmul(matmul, SmCount(RequireSm90(device)), /*starts_early=*/false, stream);
  });
}

XLA_FFI_DEFINE_HANDLER(kFusedAllReduce, FusedAllReduce,
                       BindStream().RemainingArgs().RemainingRets(), {kInGraphs});
XLA_FFI_DEFINE_HANDLER(kMatmulAlone, MatmulAlone, BindStream().RemainingArgs().RemainingRets(),
                       {kInGraphs});

}  // namespace

void AddFusedSum(std::vector<Target>& targets) {
  targets.insert(targets.end(), {{"jaxreduce_fused_all_reduce", kFusedAllReduce},
                                 {"jaxreduce_skinny_matmul", kMatmulAlone}});
}

}  // namespace jaxreduce::gpu
