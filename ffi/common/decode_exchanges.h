// The same as decode.h, for the exchanges. These take all of a call's buffers, and ignore an
// operand after those that they name, which is the prologue's result.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "core/exchange.h"
#include "core/experts.h"
#include "ffi/common/call_site.h"
#include "ffi/common/decode.h"

namespace jaxreduce {

struct AnyCall {
  RankInfo at;
  ffi::Dictionary attributes;
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;

  Buffer operand(size_t i) const {
    if (i >= operands.size()) throw Error("a native call has only ", operands.size(), " operands");
    return operands.get<Buffer>(i).value();
  }

  Buffer result(size_t i = 0) const {
    if (i >= results.size()) throw Error("a native call has only ", results.size(), " results");
    return *results.get<Buffer>(i).value();
  }
};

template <class T = std::byte>
T* DataOf(const Buffer& buffer) {
  return static_cast<T*>(buffer.untyped_data());
}

// `bytes` is the size of a chunk or a row.
inline ExchangeOptions DecodeExchangeOptions(const AnyCall& call, const Buffer& values,
                                             int64_t bytes) {
  ExchangeOptions options{.method = DecodeMethod(call.attributes),
                          .compression = DecodeCompression(call.attributes),
                          .has_nan = Attribute<bool>(call.attributes, "has_nan")};
  if (options.compression == Compression::kNone) return options;
  options.dtype = DecodeDtype(values.element_type());
  if (bytes % (TraitsOf(options.compression).values * SizeOf(options.dtype)) != 0) {
    throw Error("a compressed native call has pieces of ", bytes, " bytes, not whole blocks");
  }
  return options;
}

// The size of each of `chunks` equal parts of an operand, which its result must have too.
inline int64_t DecodeChunkBytes(const Buffer& input, const Buffer& output, int chunks) {
  const size_t bytes = input.size_bytes();
  if (bytes == 0 || bytes % chunks != 0 || bytes != output.size_bytes()) {
    throw Error("a native call on ", chunks, " chunks has ", bytes, " bytes of input and ",
                output.size_bytes(), " of output");
  }
  if (input.untyped_data() == output.untyped_data()) throw Error("an exchange can't be in place");
  return bytes / chunks;
}

// It has one array, or one for each rank.
inline std::vector<DenseExchange> DecodeAllToAll(const AnyCall& call) {
  const int ranks = call.at.ranks, arrays = call.results.size() == 1 ? 1 : ranks;
  const Buffer input = call.operand(0);
  const int64_t bytes = DecodeChunkBytes(input, call.result(), ranks / arrays);
  DenseExchange exchange = DenseExchange::AllToAll(DecodeExchangeOptions(call, input, bytes), bytes,
                                                   ranks, DataOf(input), DataOf(call.result()));
  for (int p = 1; p < arrays; ++p) {
    DecodeChunkBytes(call.operand(p), call.result(), 1);
    DecodeChunkBytes(input, call.result(p), 1);
    exchange.outgoing[p] = DataOf(call.operand(p));
    exchange.incoming[p] = DataOf(call.result(p));
  }
  return {exchange};
}

// It has any number of arrays. The attribute `sources` has a rank, or -1, for each of `devices`.
inline std::vector<DenseExchange> DecodePermute(const AnyCall& call) {
  const auto all = Attribute<ffi::Span<const int32_t>>(call.attributes, "sources");
  const auto [group, rank, ranks, first] = call.at;
  if (first + ranks > std::ssize(all)) throw Error("a native permute lacks some of its sources");
  const std::span sources(all.begin() + first, ranks);
  if (std::ranges::max(sources) >= ranks) {
    throw Error("a native permute has a source outside its group");
  }
  std::vector<DenseExchange> exchanges;
  for (size_t i = 0; i < call.results.size(); ++i) {
    const Buffer input = call.operand(i), output = call.result(i);
    const int64_t bytes = DecodeChunkBytes(input, output, 1);
    exchanges.push_back(DenseExchange::Permutation(DecodeExchangeOptions(call, input, bytes), bytes,
                                                   sources, rank, DataOf(input), DataOf(output)));
  }
  return exchanges;
}

struct RowsOf {
  explicit RowsOf(const Buffer& buffer) {
    const auto shape = buffer.dimensions();
    if (shape.size() == 0 || buffer.element_count() == 0 || shape[0] > INT32_MAX) {
      throw Error("a native call takes an array with 1 to 2^31 - 1 rows that are not empty");
    }
    count = shape[0];
    bytes = buffer.size_bytes() / count;
  }

  int32_t count;
  int64_t bytes;  // of one
};

inline int64_t CommonRowBytes(RowsOf input, RowsOf output) {
  if (input.bytes == output.bytes) return input.bytes;
  throw Error("a native call has rows of ", input.bytes, " and of ", output.bytes, " bytes");
}

// The operands are those of ragged_all_to_all. The caller has to copy the second to the result,
// unless they are one buffer.
inline RaggedExchange DecodeRagged(const AnyCall& call) {
  const Buffer input = call.operand(0), output = call.result();
  const RowsOf from(input), to(output);
  const int64_t row_bytes = CommonRowBytes(from, to);
  const int slices = call.operand(2).element_count() / call.at.ranks;
  Require(call.operand(1), output.element_type(), output.element_count());
  if (DataOf(input) == DataOf(output)) throw Error("an exchange can't be in place");
  auto table = [&](int i) {
    const Buffer buffer = call.operand(i);
    const bool is_wide = buffer.element_type() == ffi::S64;
    Require(buffer, is_wide ? ffi::S64 : ffi::S32, int64_t{slices} * call.at.ranks);
    return Indices{buffer.untyped_data(), is_wide};
  };
  return {DecodeExchangeOptions(call, input, row_bytes),
          row_bytes,
          from.count,
          to.count,
          slices,
          DataOf(input),
          DataOf(output),
          table(2),
          table(3),
          table(4),
          table(5)};
}

// The table of choices has the shape [ranks, tokens, top_k].
inline void RequireTable(const Buffer& table) {
  const int64_t count = table.element_count();
  if (table.dimensions().size() != 3 || count == 0 || count > INT32_MAX) {
    throw Error("a native call takes a table of 1 to 2^31 - 1 choices, in three dimensions");
  }
  Require(table, ffi::S32, count);
}

// From the chosen experts and the rank, to the other members of Routing in their order.
inline Routing DecodeRouting(const AnyCall& call) {
  const Buffer chosen = call.operand(0);
  RequireTable(chosen);
  const int ranks = chosen.dimensions()[0], on_a_rank = call.result(1).element_count();
  const int32_t choices = chosen.element_count();
  auto integers = [](const Buffer& buffer, int64_t count) {
    Require(buffer, ffi::S32, count);
    return DataOf<int32_t>(buffer);
  };
  return {ranks,
          ranks * on_a_rank,
          Attribute<int32_t>(call.attributes, "capacity"),
          choices,
          integers(call.operand(1), 1),
          DataOf<int32_t>(chosen),
          integers(call.result(0), choices),
          integers(call.result(1), on_a_rank),
          integers(call.result(2), 1),
          integers(call.result(3), 1)};
}

// The operands are the rows, the places, `filled`, and in a combine that is `weighted` the weights.
inline TokenExchange DecodeTokens(const AnyCall& call, bool combines) {
  const Buffer input = call.operand(0), places = call.operand(1), output = call.result();
  const RowsOf tokens(combines ? output : input), rows(combines ? input : output);
  RequireTable(places);
  const int top_k = places.dimensions()[2];
  Require(places, ffi::S32, int64_t{call.at.ranks} * tokens.count * top_k);
  Require(call.operand(2), ffi::S32, 1);
  const int64_t row_bytes = CommonRowBytes(tokens, rows);
  TokenExchange exchange{DecodeExchangeOptions(call, input, row_bytes),
                         row_bytes,
                         tokens.count,
                         top_k,
                         rows.count,
                         DataOf<int32_t>(places),
                         DataOf<int32_t>(call.operand(2)),
                         nullptr,
                         DataOf(input),
                         DataOf(output)};
  if (combines) exchange.options.dtype = DecodeDtype(input.element_type());
  if (combines && Attribute<bool>(call.attributes, "weighted")) {
    Require(call.operand(3), ffi::F32, int64_t{tokens.count} * top_k);
    exchange.weights = DataOf<float>(call.operand(3));
  }
  return exchange;
}

}  // namespace jaxreduce
