// The launchers of the biased kernels for Hopper, which take 16-bit vectors.
//
// Their bias is [items, heads, queries, keys] in natural units, with the keys padded to a multiple
// of 8. A token axis that shares it has the size of one tile. Their statistics are in base 2.
#pragma once

#include "attention/biased/params.h"

namespace jax_na::attention::biased::sm90 {

constexpr int kMostStages = 6;

// A block works on `across` tiles in each of `rows` rows, with one warpgroup for each tile. In the
// bias pass the tiles are those of keys, and the rows are parts.
struct Plan {
  int32_t across, rows;
  int32_t stages, own_stages;  // of the rings of other and of own tiles
  int32_t heads_together;      // that neighbouring blocks take
  int32_t blocks;
};

__host__ __device__ inline int bias_tokens(const Side& side) {
  return side.shares_bias ? kTileTokens : side.tokens;
}

__host__ __device__ inline int bias_pitch(const Side& keys) {
  return (bias_tokens(keys) + 7) / 8 * 8;
}

// These refuse a plan with more warpgroups or shared memory than the kernel has.
cudaError_t launch(const Problem&, const Plan&, const ForwardArrays&, cudaStream_t);
cudaError_t launch(const Problem&, const Plan&, const QueryArrays&, cudaStream_t);
cudaError_t launch(const Problem&, const Plan&, const KeyArrays&, cudaStream_t);
cudaError_t launch(const Problem&, const Plan&, const BiasArrays&, cudaStream_t);

}  // namespace jax_na::attention::biased::sm90
