// Finds a key with a large weight for each of a lane's two rows. row_sums.cuh says what for.
#pragma once

#include "attention/row_summary.h"
#include "common/fragments.cuh"

namespace jax_na::attention {

// The caller numbers the columns.
class HeavyKeys {
  static constexpr uint32_t kPlaceBits = 31;  // of a weight, which give way to its place

 public:
  __device__ __forceinline__ void start_with(const RowSummary& earlier, int half) {
    heaviest_[half] = __float_as_uint(earlier.weight);
    first_[half] = earlier.key - lane_index() % 4 * 2;
  }

  // Takes the weights of the columns from `first` on. Hidden pairs must have weight 0.
  template <int kColumns>
  __device__ __forceinline__ void find_heaviest(const Accumulator<kColumns>& weights,
                                                uint32_t first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) search(weights, first, half);
  }

  // Like find_heaviest() at a third of the cost, but the key may have as little as 1/16 of the
  // largest weight. name(column) gives the number for one of these columns.
  template <int kColumns, typename Name>
  __device__ __forceinline__ void find(const Accumulator<kColumns>& weights, Name name) {
    constexpr uint32_t kTimes16 = 4 << 23;  // added to a float's bits
    uint32_t most[2] = {};
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const float* pair = &weights.at[i / 2][i % 2 * 2];
      most[i % 2] = __vimax3_u32(most[i % 2], __float_as_uint(pair[0]), __float_as_uint(pair[1]));
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (__builtin_expect(most[half] <= heaviest_[half] + kTimes16, true)) continue;
      search(weights, 0, half);
      first_[half] = name(own_column(half)) - own_column(half);
    }
  }

  // Costs next to nothing, given this lane's sums of the weights. The key may have as little as
  // 1/64 of the largest weight.
  template <int kColumns>
  __device__ __forceinline__ void find(const Accumulator<kColumns>& weights, uint32_t first,
                                       const float (&sums)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (__builtin_expect(sums[half] > 64 * __uint_as_float(heaviest_[half]), false))
        search(weights, first, half);
    }
  }

  // Call this when the weights that it has seen are multiplied by these factors.
  __device__ __forceinline__ void scale(const float (&by_half)[2]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float weight = __uint_as_float(heaviest_[half] & ~kPlaceBits) * by_half[half];
      heaviest_[half] = __float_as_uint(weight) & ~kPlaceBits | heaviest_[half] & kPlaceBits;
    }
  }

  // Gives the weight and the column of the row's heaviest. All lanes must call.
  __device__ __forceinline__ RowSummary of_row(int half) const {
    uint32_t ranked = heaviest_[half] & ~kPlaceBits | lane_index();
    ranked = max(ranked, __shfl_xor_sync(kAllLanes, ranked, 1));
    ranked = max(ranked, __shfl_xor_sync(kAllLanes, ranked, 2));
    const uint32_t own = first_[half] + own_column(half);
    return {0, 0, __uint_as_float(ranked & ~kPlaceBits), __shfl_sync(kAllLanes, own, ranked % 32)};
  }

 private:
  // Returns the column, in its fragment, of the heaviest key that this lane has found.
  __device__ __forceinline__ uint32_t own_column(int half) const {
    const uint32_t place = heaviest_[half] & kPlaceBits;
    return place / 2 * 8 + lane_index() % 4 * 2 + place % 2;
  }

  template <int kColumns>
  __device__ __forceinline__ void search(const Accumulator<kColumns>& weights, uint32_t first,
                                         int half) {
    static_assert(kColumns / 4 <= kPlaceBits + 1);
    const auto ranked = [&](int place) {
      const float weight = weights.at[place / 2][2 * half + place % 2];
      return __float_as_uint(weight) & (kColumns > 16 ? weight_bits_ : ~kPlaceBits) | place;
    };
    uint32_t best = heaviest_[half];
#pragma unroll
    for (int place = 0; place < kColumns / 4; place += 2)
      best = __vimax3_u32(best, ranked(place), ranked(place + 1));
    if (best != heaviest_[half]) first_[half] = first;
    heaviest_[half] = best;
  }

  uint32_t heaviest_[2] = {}, first_[2] = {};
  // An instruction takes one constant, and many places would each need a move.
  uint32_t weight_bits_ = ~kPlaceBits | blockIdx.z;
};

}  // namespace jax_na::attention
