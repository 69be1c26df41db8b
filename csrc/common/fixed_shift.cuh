// A softmax whose shift does not follow the maximum, so that nothing is ever rescaled. That suits
// bfloat16 weights, which have the range of float32. A row that leaves the range is done again.
#pragma once

#include "common/online_softmax.cuh"

namespace jax_na {

template <typename T>
constexpr bool kCanFixShift = std::is_same_v<T, Bfloat16>;

// Whether a row's sum of weights is one to divide by, and this lane's part of its output is finite.
// Below the range, too many weights would have been flushed to zero. The output is the first kDim
// columns of `out`.
template <int kDim, int kColumns>
__device__ __forceinline__ bool is_in_range(float total, const Accumulator<kColumns>& out,
                                            int half) {
  float zeros[2] = {0, 0};
#pragma unroll
  for (int i = 0; i < kDim / 4; ++i)
    zeros[i % 2] = fmaf(out.at[i / 2][2 * half + i % 2], 0, zeros[i % 2]);
  return total + zeros[0] + zeros[1] > 0x1p-60f && total < 0x1p120f;
}

// Has the members of OnlineSoftmax, and a shift of zero.
struct UnshiftedSoftmax {
  float sum[2];
  // The output is divided by the sum of the rounded weights. Their errors then cancel where one key
  // has all the weight, as they do beside a shift that makes its weight 1.
  float rounded_sum[4];

  __device__ __forceinline__ static UnshiftedSoftmax from(const OnlineSoftmax& start) {
    const float share = start.sum[0] * fast_exp2(start.top[0]);
    return {{share, share}, {4 * share, 0, 4 * share, 0}};
  }

  template <int kFragments, int kDim>
  __device__ __forceinline__ void weigh(Scores (&logits)[kFragments], Accumulator<kDim>&) {
    constexpr uint32_t kOnes = 0x3f803f80;
#pragma unroll
    for (Scores& fragment : logits) {
      fragment.for_each([this](float& x, int, int i) { sum[i / 2] += x = fast_exp2(x); });
      mma<Bfloat16>(rounded_sum, round_to<Bfloat16>(fragment).at[0], kOnes, kOnes);
    }
  }

  __device__ __forceinline__ float total(int half) const { return rounded_sum[2 * half]; }

  __device__ __forceinline__ float log_sum_exp(int half, float) const {
    return fast_log2(sum_of_quad(sum[half])) * kLn2;
  }
};

}  // namespace jax_na
