// What the patch and box kernels both work out about their rows.
#pragma once

#include "attention/params.h"
#include "common/rows.cuh"

namespace jax_na::attention {

__host__ __device__ inline uint32_t rpb_entries(const Inputs& inputs, int rpb_size) {
  return inputs.copies * inputs.heads * rpb_size;
}

// Whether this lane's row in the given half is a key that the mask hides.
__device__ __forceinline__ bool is_hidden(const ScoreInputs& in, const RowTokens& rows, int half) {
  return in.key_codes && rows.inside[half] && __ldg(in.key_codes + rows.token[half]) == 0;
}

// What to subtract from a query's logits to get its weights.
__device__ __forceinline__ float shift_in_base_2(float lse) {
  return lse < kLowestLiveLse ? kLseOfTheDead : lse * kLog2E;
}

// With weights p and logits s, `sum` is that of p (s' v + v') over each row's keys, and `mean` is
// this lane's share of that of p s'. The latter is the tangent of the log-sum-exp.
template <typename T, int kDim>
__device__ __forceinline__ void store_tangents(Accumulator<kDim>& sum, const float (&mean)[2],
                                               const TangentArrays& arrays, int heads, int head,
                                               const RowTokens& rows) {
  const float t_lse[2] = {sum_of_quad(mean[0]), sum_of_quad(mean[1])};
  add_rows<T>(sum, {-t_lse[0], -t_lse[1]}, arrays.out, head, rows);
  store_rows<T>(sum, {1, 1}, arrays.t_out, head, rows);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (rows.inside[half] && lane_index() % 4 == 0)
      arrays.t_lse[rows.token[half] * heads + head] = t_lse[half];
  }
}

__device__ __forceinline__ QueryStatistics split_statistics(float lse, float delta) {
  return {{to_tf32(lse), lse - to_tf32(lse)}, {to_tf32(delta), delta - to_tf32(delta)}};
}

}  // namespace jax_na::attention
