// Rounds the exact sums of the rpb's gradient to float32.
#include "attention/exact_sum.cuh"

namespace jax_na::attention {

extern "C" __global__ void jax_na_round_sums(const ExactSums sums, float* out) {
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < sums.count) out[index] = read_sum(sums, index);
}

}  // namespace jax_na::attention
