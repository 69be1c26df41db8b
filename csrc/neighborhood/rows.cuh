// What the patch and box kernels both work out about their rows.
#pragma once

#include "common/rows.cuh"
#include "neighborhood/params.h"

namespace jax_na::neighborhood {

__host__ __device__ inline uint32_t table_entries(const Inputs& inputs, int table_size) {
  return inputs.copies * inputs.heads * table_size;
}

// Whether this lane's row in the given half is a key that the mask hides.
__device__ __forceinline__ bool is_hidden(const PairInputs& in, const RowTokens& rows, int half) {
  return in.key_codes && rows.inside[half] && __ldg(in.key_codes + rows.token[half]) == 0;
}

__device__ __forceinline__ QueryStatistics split_statistics(float lse, float delta) {
  return {{to_tf32(lse), lse - to_tf32(lse)}, {to_tf32(delta), delta - to_tf32(delta)}};
}

}  // namespace jax_na::neighborhood
