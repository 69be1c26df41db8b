// How a warp's 16 rows of results reach the caller's arrays.
#pragma once

#include "common/live_rows.h"
#include "common/online_softmax.cuh"
#include "common/vectors.h"

namespace jax_na {

// This lane's two rows. The token of a row outside the grid means nothing.
struct RowTokens {
  uint32_t token[2];
  bool inside[2];
};

__device__ __forceinline__ uint32_t unit_index(const Vectors& array, uint32_t token, int head,
                                               int unit) {
  return token * array.token_units + (head * array.head_units + unit);
}

// Writes `factor` times this warp's rows.
template <typename T, int kDim>
__device__ __forceinline__ void store_rows(const Accumulator<kDim>& fragment,
                                           const float (&factor)[2], const Vectors& to, int head,
                                           const RowTokens& rows) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int units = rows.inside[half] ? to.head_units : 0;
    const auto unit = [&](int n) { return to.data + unit_index(to, rows.token[half], head, n); };
    if constexpr (sizeof(T) == 4) {
      store_floats(fragment.at, half, factor[half], unit(0), units);
    } else {
      store_half<T>(fragment, half, factor[half], unit(lane_index() % 4), units);
    }
  }
}

// Writes the normalized output, and the log-sum-exp if it is wanted.
template <typename T, int kDim>
__device__ __forceinline__ void store_attention(const Accumulator<kDim>& out,
                                                const OnlineSoftmax& softmax, const Vectors& to,
                                                float* lses, int heads, int head,
                                                const RowTokens& rows) {
  const float total[2] = {softmax.total(0), softmax.total(1)};
  store_rows<T>(out, {inverse_or_zero(total[0]), inverse_or_zero(total[1])}, to, head, rows);
  if (!lses) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float lse = softmax.log_sum_exp(half, total[half]);
    if (rows.inside[half] && lane_index() % 4 == 0) lses[rows.token[half] * heads + head] = lse;
  }
}

}  // namespace jax_na
