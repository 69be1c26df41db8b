// A softmax over columns that arrive a few fragments at a time. Logits are in base 2.
#pragma once

#include "common/fragments.cuh"

namespace jax_na {

struct OnlineSoftmax {
  // The maximum starts finite, so that a row of masked logits gives zeros and not NaN.
  float top[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {0, 0};

  // Turns logits into unnormalized weights, and rescales what earlier weights have accumulated.
  template <int kFragments, int kDim>
  __device__ __forceinline__ void weigh(Scores (&logits)[kFragments], Accumulator<kDim>& earlier) {
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float high = top[half];
#pragma unroll
      for (Scores& fragment : logits) {
        high = fmaxf(high, fmaxf(fmaxf(fragment.at[0][2 * half], fragment.at[0][2 * half + 1]),
                                 fmaxf(fragment.at[1][2 * half], fragment.at[1][2 * half + 1])));
      }
      high = max_of_quad(high);
      shrink[half] = fast_exp2(top[half] - high);
      top[half] = high;
      sum[half] *= shrink[half];
    }
    earlier.scale(shrink);
#pragma unroll
    for (Scores& fragment : logits) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& x = fragment.at[i / 4][i % 4];
        x = fast_exp2(x - top[i % 4 / 2]);
        sum[i % 4 / 2] += x;
      }
    }
  }

  // The sum of a row's weights over its four lanes. Zero if it has no visible column.
  __device__ __forceinline__ float total(int half) const { return sum_of_quad(sum[half]); }

  __device__ __forceinline__ float log_sum_exp(int half, float total) const {
    return (top[half] + fast_log2(total)) * kLn2;
  }
};

__device__ __forceinline__ float inverse_or_zero(float total) {
  return total == 0 ? 0 : fast_inverse(total);
}

}  // namespace jax_na
