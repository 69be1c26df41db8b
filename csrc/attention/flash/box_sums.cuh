// What a key pass that forms dQ has summed for a box of 64 queries.
#pragma once

#include "attention/rows.cuh"

namespace jax_na::attention::flash {

// It keeps the order of a warpgroup's registers.
template <int kChannels>
struct BoxSums {
  float4 d_query[4][kChannels / 8][32];
  float2 totals[4][8];  // of the logits' rounded gradients

  template <int kAll>
  __device__ __forceinline__ void write(int warp, const Accumulator<kAll>& x, float2 total) {
#pragma unroll
    for (int n = 0; n < kChannels / 8; ++n)
      d_query[warp][n][lane_index()] = {x.at[n][0], x.at[n][1], x.at[n][2], x.at[n][3]};
    if (lane_index() % 4 == 0) totals[warp][lane_index() / 4] = total;
  }

  // Returns the totals.
  __device__ __forceinline__ float2 read(int warp, Accumulator<kChannels>& x) const {
#pragma unroll
    for (int n = 0; n < kChannels / 8; ++n) {
      const float4 four = __ldg(&d_query[warp][n][lane_index()]);
      x.at[n][0] = four.x, x.at[n][1] = four.y, x.at[n][2] = four.z, x.at[n][3] = four.w;
    }
    return __ldg(&totals[warp][lane_index() / 4]);
  }
};

// In the kernels before and after that pass, a block of four warps takes a box of one head.
struct OwnBox {
  __device__ __forceinline__ OwnBox(const Inputs& inputs, const QuerySums& sums)
      : head(blockIdx.x % inputs.heads), item(blockIdx.x / inputs.heads / sums.boxes) {
    const uint32_t box = blockIdx.x / inputs.heads % sums.boxes;
    number = (item * inputs.heads + head) * sums.boxes + box;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      query[half] = 64 * box + 16 * warp_index() + 8 * half + lane_index() / 4;
      rows.token[half] = item * sums.queries + query[half];
      rows.inside[half] = query[half] < sums.queries;
    }
  }

  __device__ __forceinline__ QueryStatistics& statistics(const Inputs& inputs,
                                                         const QueryGradientArrays& arrays,
                                                         int half) const {
    return arrays.statistics[head * inputs.query_tokens + rows.token[half]];
  }

  uint32_t head, item, number;
  int query[2];
  RowTokens rows;
};

}  // namespace jax_na::attention::flash
