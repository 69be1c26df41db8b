// The step that every backward pass takes: from the log-sum-exp (LSE) back to the weights, and from
// the weights' gradients to those of the logits.
#pragma once

#include "common/softmax.cuh"

namespace jax_na {

// Makes all the weights of a query with no visible key zero. It is finite, because the tensor cores
// multiply it by zero.
constexpr float kMaskedRowShift = 0x1p100f;

template <typename T>
__device__ __forceinline__ bool is_huge(float lse) {
  return fabsf(lse) > kHugeLogit<T> && lse != -INFINITY;
}

// What to subtract from a query's logits in base 2. NaN means that its weights need the ExactLse.
template <typename T>
__device__ __forceinline__ float shift_in_base_2(float lse) {
  return lse == -INFINITY ? kMaskedRowShift : is_huge<T>(lse) ? NAN : lse * kLog2E;
}

// An LSE as the sum of two floats.
struct ExactLse {
  float value, remainder;

  // The logit must be rounded as in the forward pass.
  __device__ __forceinline__ float weight(float logit) const {
    return fast_exp2((__fsub_rn(logit, value) - remainder) * kLog2E);
  }
};

// dS = P (dP - delta). minus_delta(n, i) belongs to entry [n][i], and dropout scales dP by `kept`.
template <int kColumns, typename MinusDelta>
__device__ __forceinline__ void to_logit_gradients(Accumulator<kColumns>& gradient,
                                                   const Accumulator<kColumns>& weights,
                                                   MinusDelta minus_delta, float kept = 1) {
  gradient.for_each(
      [&](float& x, int n, int i) { x = weights.at[n][i] * fmaf(x, kept, minus_delta(n, i)); });
}

}  // namespace jax_na
