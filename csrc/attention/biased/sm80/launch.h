// The launchers of the biased kernels for sm80 and later cards.
//
// Their bias is float32 in base 2, with both token axes padded to a multiple of kPadding and cut
// into Scores: [items, heads, own / 16, others / 16, 2, lane]. Their statistics count the
// log-sum-exp in units of the scale, so that a product can start from it.
#pragma once

#include "attention/biased/params.h"

namespace jax_na::attention::biased::sm80 {

struct Plan {
  int32_t shared_bytes;  // that a block may take
};

// Along one token axis of the bias.
__host__ __device__ inline int bias_steps(const Side& side) {
  return (side.shares_bias ? kPadding : side.padded) / 16;
}

cudaError_t launch(const Problem&, const Plan&, const ForwardArrays&, cudaStream_t);
cudaError_t launch(const Problem&, const Plan&, const QueryArrays&, cudaStream_t);
cudaError_t launch(const Problem&, const Plan&, const KeyArrays&, cudaStream_t);
cudaError_t launch(const Problem&, const Plan&, const BiasArrays&, cudaStream_t);

}  // namespace jax_na::attention::biased::sm80
