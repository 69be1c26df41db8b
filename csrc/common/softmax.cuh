// The softmax of a lane's two rows, over columns that arrive a few fragments at a time.
#pragma once

#include "common/fragments.cuh"

namespace jax_na {

// Up to this size, rounding a row's shift to float32 changes no weight by more than T's own
// rounding does. A row with larger logits subtracts its shift before any other step.
template <typename T>
constexpr float kHugeLogit = std::is_same_v<T, Float32> ? 0x1p7f : 0x1p13f;

// A score x has the weight 2^(factor * (x - top)), where the factor is positive.
struct Softmax {
  // The maximum starts finite, so that a row of masked scores gives zeros and not NaN.
  float top[2] = {-FLT_MAX, -FLT_MAX};
  float sum[2] = {0, 0};

  // Adds a first score that has no value. A row's four lanes each hold a share of its sum.
  __device__ __forceinline__ void start_with(float sink, int half) {
    if (sink != -INFINITY) top[half] = sink, sum[half] = 0.25f;
  }

  __device__ __forceinline__ void start_with(float sink) {
    start_with(sink, 0), start_with(sink, 1);
  }

  // Moves `top` to the running maximum in the rows where moves(half). The caller multiplies what it
  // has summed so far by `shrink`.
  template <int kColumns, typename Moves>
  __device__ __forceinline__ void update_maximum(const Accumulator<kColumns>& x, float factor,
                                                 float (&shrink)[2], Moves moves) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float high = top[half];
#pragma unroll
      for (const auto& four : x.at) high = fmaxf(high, fmaxf(four[2 * half], four[2 * half + 1]));
      high = max_of_quad(high);
      if (!moves(half)) high = top[half];
      shrink[half] = fast_exp2((top[half] - high) * factor);
      top[half] = high;
      sum[half] *= shrink[half];
    }
  }

  // Turns each x into 2^(factor * x + shift), and adds that to its row's sum.
  template <int kColumns>
  __device__ __forceinline__ void weigh(Accumulator<kColumns>& x, float factor,
                                        const float (&shift)[2]) {
    x.for_each([&](float& entry, int, int i) {
      sum[i / 2] += entry = fast_exp2(fmaf(entry, factor, shift[i / 2]));
    });
  }

  // Turns each x into 2^x. The compiler would not drop a factor of 1 or a shift of 0.
  template <int kColumns>
  __device__ __forceinline__ void weigh(Accumulator<kColumns>& x) {
    x.for_each([&](float& entry, int, int i) { sum[i / 2] += entry = fast_exp2(entry); });
  }

  // The sum of a row's weights over its four lanes. It is zero if the row sees no column.
  __device__ __forceinline__ float total(int half) const { return sum_of_quad(sum[half]); }
};

// The compiler must not fuse this with a multiplication before it. Only then is the largest entry
// exactly zero, however large it was.
template <int kColumns>
__device__ __forceinline__ void subtract(Accumulator<kColumns>& x, const float (&by_half)[2]) {
  x.for_each([&](float& entry, int, int i) { entry = __fsub_rn(entry, by_half[i / 2]); });
}

}  // namespace jax_na
