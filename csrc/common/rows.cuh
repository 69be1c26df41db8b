// How a warp's 16 rows of results reach the caller's arrays, and come back from them.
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

// Adds `factor` times this warp's rows of an array, in the layout that store_rows() writes from.
template <typename T, int kDim>
__device__ __forceinline__ void add_rows(Accumulator<kDim>& fragment, const float (&factor)[2],
                                         const Vectors& from, int head, const RowTokens& rows) {
  constexpr int kUnits = kDim * sizeof(T) / 64;  // for each lane and half
#pragma unroll
  for (int i = 0; i < 2 * kUnits; ++i) {
    const int half = i / kUnits, k = i % kUnits, own = lane_index() % 4;
    const int unit = sizeof(T) == 4 ? 2 * own + k / 2 * 8 + k % 2 : own + 4 * k;
    uint4 found = {};
    if (rows.inside[half] && unit < from.head_units)
      found = __ldg(from.data + unit_index(from, rows.token[half], head, unit));
    uint32_t words[4] = {found.x, found.y, found.z, found.w};
    if constexpr (sizeof(T) == 2) transpose_quad(words);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if constexpr (sizeof(T) == 4) {
        fragment.at[k / 2 * 4 + j][2 * half + k % 2] += factor[half] * __uint_as_float(words[j]);
      } else {
        const float2 pair = widen_pair<T>(words[j]);
        fragment.at[4 * k + j][2 * half] += factor[half] * pair.x;
        fragment.at[4 * k + j][2 * half + 1] += factor[half] * pair.y;
      }
    }
  }
}

// Writes the normalized output, and the log-sum-exp if it is wanted.
template <typename T, int kDim, typename Softmax>
__device__ __forceinline__ void store_attention(const Accumulator<kDim>& out,
                                                const Softmax& softmax, const Vectors& to,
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
