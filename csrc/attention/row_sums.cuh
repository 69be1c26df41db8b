// Keeps what the keys have in common out of dQ.
//
// The gradients dS of a query's logits add up to a known target, usually 0, so a vector that is
// added to every key changes no dQ. Rounding breaks that sum, and trained keys share a vector that
// is many times their spread. A query pass therefore adds up dS as the tensor cores see it, and
// takes the excess times the query's heaviest key out of dQ. docs/accuracy.md has the errors.
#pragma once

#include "attention/heavy_keys.cuh"
#include "attention/score.cuh"
#include "common/rows.cuh"

namespace jax_na::attention {

// Where a column's key lies. `vector` may point into shared memory.
struct KeyPlace {
  const uint4* vector;
  uint32_t token;
};

__device__ __forceinline__ KeyPlace place_in(const Vectors& keys, uint32_t token, int head) {
  return {keys.data + unit_index(keys, token, head, 0), token};
}

// The sums of a lane's two rows. Behind a score function a slope
// may have any size, so the error of rounding is then kept apart from that of delta.
template <typename T, bool kModifies = false>
class RowSums {
 public:
  RowSums() = default;

  // Continues from the results of summary().
  __device__ __forceinline__ explicit RowSums(const RowSummary (&earlier)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums_.at[2 * half] = earlier[half].sum / 4;
      saturation_[half] = earlier[half].saturation / 4;
      heavy.start_with(earlier[half], half);
    }
  }

  // Takes the gradients of the products, which are those of the logits unless there is a soft cap.
  template <bool kOnTensorCores = true, int kColumns>
  __device__ __forceinline__ void add(const Operand<T, kColumns>& of_products) {
    sums_.template add<kOnTensorCores>(of_products);
  }

  // Like add(), given the sum over the whole of each row.
  __device__ __forceinline__ void add_totals(const Accumulator<8>& totals) {
    sums_.at[0] += totals.at[0][0] / 4, sums_.at[2] += totals.at[0][2] / 4;
  }

  // Takes the share of the weights and of the logits' gradients that a soft cap's slope leaves out.
  template <int kColumns>
  __device__ __forceinline__ void add_saturated(const Accumulator<kColumns>& weights,
                                                Accumulator<kColumns>& gradient,
                                                const Derivative<T, kColumns>& derivative) {
    if (!derivative.is_capped) return;
    gradient.for_each([&](float x, int n, int i) {
      const float share = 1 - derivative.slope(n, i);
      sums_.at[i / 2 * 2] += share * x;
      saturation_[i / 2] += share * weights.at[n][i];
    });
  }

  // Also takes the slopes of a score function, which count if there is one.
  template <int kColumns>
  __device__ __forceinline__ void add_saturated(const Accumulator<kColumns>& weights,
                                                Accumulator<kColumns>& gradient,
                                                const Derivative<T, kColumns>& cap,
                                                const Accumulator<kColumns>& slopes) {
    if (!kModifies) return add_saturated(weights, gradient, cap);
    gradient.for_each([&](float x, int n, int i) {
      const float slope = slopes.at[n][i] * (cap.is_capped ? cap.slope(n, i) : 1);
      of_logits_[i / 2] += x;
      sums_.at[i / 2 * 2] -= slope * x;
      saturation_[i / 2] += (1 - slope) * weights.at[n][i];
    });
  }

  // All lanes must call these two. The second is what rounding has added, if that is kept apart.
  __device__ __forceinline__ float total(int half) const {
    return kModifies ? sum_of_quad(of_logits_[half]) : sums_.total(half);
  }

  __device__ __forceinline__ float rounding(int half) const {
    return kModifies ? sums_.total(half) : 0;
  }

  // Its `key` is a column. All lanes must call.
  __device__ __forceinline__ RowSummary summary(int half, bool is_capped) const {
    RowSummary row = heavy.of_row(half);
    row.sum = total(half), row.saturation = is_capped ? sum_of_quad(saturation_[half]) : 0;
    return row;
  }

  HeavyKeys heavy;

 private:
  RoundedSums<T> sums_;
  float saturation_[2] = {}, of_logits_[2] = {};
};

// Corrects one row of dQ, which still lacks the scale, and returns the error of the row's delta.
// If `report` is not null, the call has only a part of the keys: the summary then goes there, and
// only `rounding` is corrected. locate(column) gives a KeyPlace, and a key has `units` of 16 bytes.
template <typename T, int kDim, typename Locate>
__device__ __forceinline__ float balance_row(Accumulator<kDim>& d_query, int half, RowSummary row,
                                             float target, RowSummary* report, int units,
                                             Locate locate, float rounding = 0) {
  // A query that is padding may have weights of NaN.
  const bool sees = row.weight > 0 && row.weight < INFINITY;
  KeyPlace key = {};
  if (sees) key = locate(row.key);
  if (report) {
    row.key = key.token;
    if (lane_index() % 4 == 0) *report = sees ? row : RowSummary{};
  }
  const bool corrects = sees && !report && fabsf(row.sum) < INFINITY;
  const float excess = corrects ? row.sum - target : 0;
  const bool rounds = sees && rounding != 0 && fabsf(rounding) < INFINITY;
  add_vector<T>(d_query, half, excess * (row.saturation - 1) - (rounds ? rounding : 0), key.vector,
                corrects || rounds ? units : 0);
  return excess;
}

}  // namespace jax_na::attention
