// What the patch and box kernels both work out about their rows.
#pragma once

#include "attention/row_sums.cuh"

namespace jax_na::attention {

// Whether this lane's row in the given half is a key that the mask hides.
__device__ __forceinline__ bool is_hidden(const ScoreInputs& in, const RowTokens& rows, int half) {
  return in.key_codes && rows.inside[half] && __ldg(in.key_codes + rows.token[half]) == 0;
}

// What to subtract from a query's logits to get its weights.
__device__ __forceinline__ float shift_in_base_2(float lse) {
  return lse < kLowestLiveLse ? kLseOfTheDead : lse * kLog2E;
}

// The weight of a query's sink, given that shift. The head is counted over the copies too.
__device__ __forceinline__ float sink_weight(const ScoreInputs& in, int head, float shift) {
  return in.sinks ? fast_exp2(add_in_base_2(-shift, __ldg(in.sinks + head))) : 0;
}

__device__ __forceinline__ float d_lse_of(const Inputs& inputs, const QueryGradientArrays& arrays,
                                          int head, const RowTokens& rows, int half) {
  if (!arrays.d_lse || !rows.inside[half]) return 0;
  return __ldg(arrays.d_lse + (rows.token[half] * inputs.heads + head));
}

// Corrects this lane's rows of dQ, and their deltas. `locate` is as in balance_row().
template <typename T, int kDim, typename Locate>
__device__ __forceinline__ void balance_rows(Accumulator<kDim>& d_query, float (&delta)[2],
                                             const float (&shift)[2], const RowSums<T>& sums,
                                             bool is_capped, const Inputs& inputs,
                                             const QueryGradientArrays& arrays, int copy, int head,
                                             const RowTokens& rows, Locate locate) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    RowSummary row = sums.summary(half, is_capped);
    const float of_sink = sink_weight(inputs.score, copy * inputs.heads + head, shift[half]);
    if (!rows.inside[half] || of_sink > kHeavySink) row.weight = 0;
    const uint32_t index = rows.token[half] * inputs.heads + head;
    const float target = delta[half] * of_sink + d_lse_of(inputs, arrays, head, rows, half);
    RowSummary* report = arrays.summaries && rows.inside[half] ? arrays.summaries + index : nullptr;
    delta[half] +=
        balance_row<T>(d_query, half, row, target, report, inputs.key.head_units, locate);
  }
}

__device__ __forceinline__ QueryStatistics split_statistics(float lse, float delta) {
  return {{to_tf32(lse), lse - to_tf32(lse)}, {to_tf32(delta), delta - to_tf32(delta)}};
}

}  // namespace jax_na::attention
