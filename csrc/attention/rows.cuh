// What the patch and box kernels both work out about their rows.
#pragma once

#include "attention/params.h"
#include "common/rows.cuh"

namespace jax_na::attention {

__host__ __device__ inline uint32_t rpb_entries(const Inputs& inputs, int rpb_size) {
  return inputs.copies * inputs.heads * rpb_size;
}

// Whether this lane's row in the given half is a key that the mask hides.
__device__ __forceinline__ bool is_hidden(const ScoreInputs& in, const RowTokens& rows, int half) {
  return in.key_codes && rows.inside[half] && __ldg(in.key_codes + rows.token[half]) == 0;
}

__device__ __forceinline__ QueryStatistics split_statistics(float lse, float delta) {
  return {{to_tf32(lse), lse - to_tf32(lse)}, {to_tf32(delta), delta - to_tf32(delta)}};
}

}  // namespace jax_na::attention
