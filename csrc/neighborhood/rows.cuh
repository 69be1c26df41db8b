// How a warp's 16 rows of results reach the caller's arrays.
#pragma once

#include "common/online_softmax.cuh"
#include "neighborhood/params.h"

namespace jax_na::neighborhood {

// This lane's two rows. The token of a row outside the grid means nothing.
struct RowTokens {
  uint32_t token[2];
  bool inside[2];
};

__device__ __forceinline__ uint32_t unit_index(const Vectors& array, uint32_t token, int head,
                                               int unit) {
  return token * array.token_units + (head * array.head_units + unit);
}

__host__ __device__ inline uint32_t table_entries(const Inputs& inputs, int table_size) {
  return inputs.copies * inputs.heads * table_size;
}

// Writes `factor` times this warp's rows.
template <typename T, int kDim>
__device__ __forceinline__ void store_rows(const Accumulator<kDim>& tile, const float (&factor)[2],
                                           const Vectors& to, int head, const RowTokens& rows) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int units = rows.inside[half] ? to.head_units : 0;
    const auto unit = [&](int n) { return to.data + unit_index(to, rows.token[half], head, n); };
    if constexpr (sizeof(T) == 4) {
      store_floats(tile.at, half, factor[half], unit(0), units);
    } else {
      store_half<T>(tile, half, factor[half], unit(lane_index() % 4), units);
    }
  }
}

// Whether this lane's row in the given half is a key that the mask hides.
__device__ __forceinline__ bool is_hidden(const PairInputs& in, const RowTokens& rows, int half) {
  return in.key_codes && rows.inside[half] && __ldg(in.key_codes + rows.token[half]) == 0;
}

// Writes the normalized output, and the log-sum-exp if it is wanted.
template <typename T, int kDim>
__device__ __forceinline__ void store_attention(const Accumulator<kDim>& out,
                                                const OnlineSoftmax& softmax,
                                                const ForwardArrays& arrays, int heads, int head,
                                                const RowTokens& rows) {
  const float total[2] = {softmax.total(0), softmax.total(1)};
  store_rows<T>(out, {inverse_or_zero(total[0]), inverse_or_zero(total[1])}, arrays.out, head,
                rows);
  if (!arrays.lse) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float lse = softmax.log_sum_exp(half, total[half]);
    if (rows.inside[half] && lane_index() % 4 == 0)
      arrays.lse[rows.token[half] * heads + head] = lse;
  }
}

__device__ __forceinline__ QueryStatistics split_statistics(float lse, float delta) {
  return {{to_tf32(lse), lse - to_tf32(lse)}, {to_tf32(delta), delta - to_tf32(delta)}};
}

}  // namespace jax_na::neighborhood
