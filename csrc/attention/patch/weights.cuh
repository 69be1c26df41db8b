// Turns a step's products into logits and weights. Only a careful pass, one after the first
// attempt, pays for hidden NaN and for huge logits.
#pragma once

#include "attention/patch/pairs.cuh"

namespace jax_na::attention::patch {

using PatchScore = Score<Element, kCapped>;

// Zeroes the entries of hidden pairs, since neither adding -inf nor a weight of 0 cancels a NaN.
template <bool kCareful>
__device__ __forceinline__ void clear_hidden(Scores& x, const Scores& bias) {
  if (!kCareful) return;
  x.for_each([&](float& entry, int n, int i) { entry = bias.at[n][i] == -INFINITY ? 0 : entry; });
}

// Takes what Score::bound() leaves, and a bias in base 2.
__device__ __forceinline__ void to_natural_logits(const PatchScore& score, Scores& x,
                                                  const Scores& bias) {
  score.to_natural_logits(x, [&](int n, int i) { return __fmul_rn(bias.at[n][i], kLn2); });
}

// Turns products into the weights of the forward pass. `shifted` is the bias, less any part of the
// query's shift_in_base_2(), and shift(n, i) the rest. exact(n, i) gives the ExactLse.
template <bool kCareful, typename Shift, typename Exact>
__device__ __forceinline__ auto to_weights(const PatchScore& score, Scores& x, const Scores& bias,
                                           const Scores& shifted, Shift shift, Exact exact) {
  clear_hidden<kCareful>(x, bias);
  const auto derivative = score.bound(x);
  Scores logits = x;
  if (kCareful) to_natural_logits(score, logits, bias);
  score.to_logits_in_base_2(x, shifted);
  x.for_each([&](float& weight, int n, int i) {
    weight = fast_exp2(weight - shift(n, i));
    if (kCareful && isnan(shifted.at[n][i] - shift(n, i)))
      weight = exact(n, i).weight(logits.at[n][i]);
  });
  clear_hidden<kCareful>(x, bias);
  return derivative;
}

// Whether a row's results are finite. A hidden NaN spoils a whole row, or else one channel of every
// row, so the first attempt need not look at them all.
template <bool kCareful>
__device__ __forceinline__ bool looks_finite(const Accumulator<kDim>& x, int half) {
  return kCareful || half == 0 ? is_finite<kDim>(x, half) : is_finite<4>(x, half);
}

// The shifts of a lane's two queries. The first attempt gives a huge one no weights.
template <bool kCareful>
struct QueryShifts {
  float of[2];

  // Tells whether this attempt leaves the query to a later one.
  __device__ __forceinline__ bool set(int half, float lse) {
    const bool waits = !kCareful && is_huge<Element>(lse);
    of[half] = waits ? kMaskedRowShift : shift_in_base_2<Element>(lse);
    return waits;
  }

  template <typename W>
  __device__ __forceinline__ auto to_weights(const W& warp, int item, Scores& x,
                                             const Scores& bias) const {
    return patch::to_weights<kCareful>(
        warp.score, x, bias, bias, [&](int, int i) { return of[i / 2]; },
        [&](int, int i) { return exact_lse(warp.inputs, warp.head, warp.job.rows(item), i / 2); });
  }
};

}  // namespace jax_na::attention::patch
