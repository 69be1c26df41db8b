// Writes each query's statistics for a key pass that no query pass comes before.
#include "attention/flash/box_sums.cuh"

namespace jax_na::attention::flash {

// With registers for all its loads at once, it reads whole lines.
extern "C" __global__ __launch_bounds__(128, 4) void jax_na_flash_query_statistics(
    const __grid_constant__ Inputs inputs, const __grid_constant__ QueryGradientArrays arrays,
    const __grid_constant__ QuerySums sums) {
  const OwnBox own(inputs, sums);
  QueryStatistics found[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float lse = read_for(inputs, inputs.lse, own.head, own.rows, half);
    const float delta = find_delta<Element, kDim>(inputs, arrays, own.head, own.rows, half);
    found[half] = to_statistics(shift_in_base_2<Element>(lse), lse == -INFINITY ? 0 : delta);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    if (own.rows.inside[half] && lane_index() % 4 == 0)
      own.statistics(inputs, arrays, half) = found[half];
  }
}

}  // namespace jax_na::attention::flash
