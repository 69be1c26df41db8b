// What the patch and flash kernels both work out about their rows.
#pragma once

#include "attention/retry.cuh"
#include "attention/row_sums.cuh"
#include "common/backward.cuh"
#include "common/runs.cuh"

namespace jax_na::attention {

// Whether this lane's row in the given half is a key that the mask hides.
__device__ __forceinline__ bool is_hidden(const ScoreInputs& in, const RowTokens& rows, int half) {
  return in.key_codes && rows.inside[half] && __ldg(in.key_codes + rows.token[half]) == 0;
}

// Reads a query's entry of an array [tokens, heads], which may be null.
__device__ __forceinline__ float read_for(const Inputs& inputs, const float* array, int head,
                                          const RowTokens& rows, int half, float absent = 0) {
  if (!array || !rows.inside[half]) return absent;
  return __ldg(array + (rows.token[half] * inputs.heads + head));
}

// Returns out . d_out - d_lse. In TF32, it rounds d_out as the products with the values do.
template <typename T, int kChannels>
__device__ __forceinline__ float find_delta(const Inputs& inputs, const QueryGradientArrays& arrays,
                                            int head, const RowTokens& rows, int half) {
  using Unit = Run<T, 16 / sizeof(T)>;
  constexpr bool kRounds = std::is_same_v<T, Tf32>;
  float sum = 0;
#pragma unroll
  for (int first = 0; first < kChannels * sizeof(T) / 16; first += 4) {
    const auto read = [&, unit = first + lane_index() % 4](const Vectors& array) {
      uint4 x = {};
      if (rows.inside[half] && unit < array.head_units)
        x = __ldg(array.data + unit_index(array, rows.token[half], head, unit));
      return elements_of<T>(x);
    };
    const Unit out = read(arrays.out), d_out = read(arrays.d_out);
    const Unit remainder = sizeof(T) == 2 ? read(arrays.remainder) : Unit{};
#pragma unroll
    for (int i = 0; i < 16 / sizeof(T); ++i)
      sum = fmaf(out[i] + remainder[i], kRounds ? as_factor(d_out[i]) : d_out[i], sum);
  }
  return sum_of_quad(sum) - read_for(inputs, arrays.d_lse, head, rows, half);
}

__device__ __forceinline__ ExactLse exact_lse(const Inputs& inputs, int head, const RowTokens& rows,
                                              int half) {
  return {read_for(inputs, inputs.lse, head, rows, half),
          read_for(inputs, inputs.lse_remainder, head, rows, half)};
}

// The weight of a query's sink, given its shift_in_base_2().
__device__ __forceinline__ float sink_weight(const Inputs& inputs, int copy, int head,
                                             const RowTokens& rows, int half, float shift) {
  if (!inputs.score.sinks) return 0;
  const float sink = read_sink(inputs, copy, head);
  if (isnan(shift)) return exact_lse(inputs, head, rows, half).weight(sink);
  return fast_exp2(add_in_base_2(-shift, sink));
}

// Corrects this lane's rows of dQ, which start at `first_unit`, and their deltas. `locate` is as in
// balance_row().
template <typename T, bool kModifies, int kDim, typename Locate>
__device__ __forceinline__ void balance_rows(Accumulator<kDim>& d_query, float (&delta)[2],
                                             const float (&shift)[2],
                                             const RowSums<T, kModifies>& sums, bool is_capped,
                                             const Inputs& inputs,
                                             const QueryGradientArrays& arrays, int copy, int head,
                                             const RowTokens& rows, Locate locate,
                                             int first_unit = 0) {
  const auto from_first = [&](uint32_t column) {
    const KeyPlace whole = locate(column);
    return KeyPlace{whole.vector + first_unit, whole.token};
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    RowSummary row = sums.summary(half, is_capped);
    const float of_sink = sink_weight(inputs, copy, head, rows, half, shift[half]);
    // In exact float32, the target's own rounding outweighs the excess beside a lighter sink.
    const float heavy = std::is_same_v<T, Float32> ? 0.75f : kHeavySink;
    if (!rows.inside[half] || of_sink > heavy) row.weight = 0;
    const uint32_t index = rows.token[half] * inputs.heads + head;
    const float target = delta[half] * of_sink + read_for(inputs, arrays.d_lse, head, rows, half);
    RowSummary* report = arrays.summaries && rows.inside[half] ? arrays.summaries + index : nullptr;
    delta[half] +=
        balance_row<T>(d_query, half, row, target, report, inputs.key.head_units - first_unit,
                       from_first, sums.rounding(half));
  }
}

__device__ __forceinline__ QueryStatistics to_statistics(float shift, float delta) {
  const auto rest = [](float x) {
    return to_tf32(__uint_as_float(remainder_of(__float_as_uint(x))));
  };
  return {shift, rest(shift), delta, rest(delta)};
}

}  // namespace jax_na::attention
