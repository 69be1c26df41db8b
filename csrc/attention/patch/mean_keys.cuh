// The second way to keep the keys' common part out of dQ, which row_sums.cuh describes.
//
// If delta is off by e, then dQ is off by e times the query's weighted mean key. One more product
// gives that mean, so the correction is exact and the output needs no remainder. A small window
// saves more time by that than the product takes, as long as the registers hold the mean.
#pragma once

#include "attention/rows.cuh"

namespace jax_na::attention::patch {

// Corrects this lane's rows of dQ and their deltas, or else reports the sums and the means.
template <typename T, int kDim>
__device__ __forceinline__ void balance_rows(Accumulator<kDim>& d_query, float (&delta)[2],
                                             const float (&shift)[2], const RowSums<T>& sums,
                                             const Accumulator<kDim>& mean_key,
                                             const Inputs& inputs,
                                             const QueryGradientArrays& arrays, int copy, int head,
                                             const RowTokens& rows) {
  if (arrays.summaries) {
    const int64_t count = int64_t{inputs.query_tokens} * inputs.heads;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float sum = sums.total(half);
      if (!rows.inside[half]) continue;
      const int64_t index = rows.token[half] * inputs.heads + head;
      if (lane_index() % 4 == 0) arrays.summaries[index] = {sum};
      auto* mean = reinterpret_cast<float2*>(arrays.summaries + count) + index * (kDim / 2);
#pragma unroll
      for (int n = 0; n < kDim / 8; ++n)
        mean[4 * n + lane_index() % 4] = {mean_key.at[n][2 * half], mean_key.at[n][2 * half + 1]};
    }
    return;
  }
  float excess[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float of_sink = sink_weight(inputs, copy, head, rows, half, shift[half]);
    excess[half] =
        sums.total(half) - delta[half] * of_sink - read_for(inputs, arrays.d_lse, head, rows, half);
    if (!(fabsf(excess[half]) < INFINITY)) excess[half] = 0;
    delta[half] += excess[half];
  }
  d_query.for_each([&](float& x, int n, int i) { x -= excess[i / 2] * mean_key.at[n][i]; });
}

}  // namespace jax_na::attention::patch
