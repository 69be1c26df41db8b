// The sums of a tangent pass. With weights p and logits s, the tangent of the log-sum-exp is the
// sum m of p s', and that of the output is the sum of p (s' v + v') less m times the output.
//
// What the keys have in common gives a query's s' a large common part, which would not cancel after
// rounding. So each query subtracts an estimate of m, its center, from its s' first.
#pragma once

#include "attention/rows.cuh"

namespace jax_na::attention {

template <typename T>
class TangentSums {
 public:
  // Turns the tangents of the logits into p (s' - center). Hidden pairs must have weight 0.
  template <int kColumns>
  __device__ __forceinline__ void weigh(Accumulator<kColumns>& changes,
                                        const Accumulator<kColumns>& weights) {
    if (__any_sync(kAllLanes, has_center_ != 3)) find_centers(changes, weights);
    changes.for_each([&](float& change, int n, int i) {
      change = weights.at[n][i] == 0 ? 0 : weights.at[n][i] * (change - center_[i / 2]);
      mean_[i / 2] += change;
    });
  }

  // Takes the results of weigh() as the tensor cores see them, before any dropout.
  template <bool kOnTensorCores = true, int kColumns>
  __device__ __forceinline__ void add(const Operand<T, kColumns>& changes) {
    rounded_.template add<kOnTensorCores>(changes);
  }

  // `sum` is that of p ((s' - center) v + v'), and `shift` each row's shift_in_base_2().
  template <int kDim>
  __device__ __forceinline__ void store(Accumulator<kDim>& sum, const float (&shift)[2],
                                        const Inputs& inputs, const TangentArrays& arrays, int copy,
                                        int head, const RowTokens& rows) const {
    float factor[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float of_sink = sink_weight(inputs, copy, head, rows, half, shift[half]);
      const float t_lse = sum_of_quad(mean_[half]) + center_[half] * (1 - of_sink);
      if (rows.inside[half] && lane_index() % 4 == 0)
        arrays.t_lse[rows.token[half] * inputs.heads + head] = t_lse;
      factor[half] = center_[half] * of_sink - rounded_.total(half);
    }
    add_rows<T>(sum, factor, arrays.out, head, rows);
    if (arrays.remainder.data) add_rows<T>(sum, factor, arrays.remainder, head, rows);
    store_rows<T>(sum, {1, 1}, arrays.t_out, head, rows);
  }

 private:
  // A row's center is a mean over the first columns that it sees. It follows their weights only if
  // those are large, because one odd key, such as a first token, may outweigh a few light ones.
  template <int kColumns>
  __device__ __forceinline__ void find_centers(const Accumulator<kColumns>& changes,
                                               const Accumulator<kColumns>& weights) {
    constexpr float kEvenWeight = 0x1p-6f / kColumns;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float sum = 0, total = 0;
#pragma unroll
      for (int i = 0; i < kColumns / 4; ++i) {
        const float weight = weights.at[i / 2][2 * half + i % 2];
        if (weight == 0) continue;
        sum = fmaf(weight + kEvenWeight, changes.at[i / 2][2 * half + i % 2], sum);
        total += weight + kEvenWeight;
      }
      sum = sum_of_quad(sum), total = sum_of_quad(total);
      if (has_center_ >> half & 1 || total == 0) continue;
      center_[half] = sum * fast_inverse(total);
      has_center_ |= 1 << half;
    }
  }

  float center_[2] = {}, mean_[2] = {};
  RoundedSums<T> rounded_;
  uint32_t has_center_ = 0;  // a bit for each half
};

}  // namespace jax_na::attention
