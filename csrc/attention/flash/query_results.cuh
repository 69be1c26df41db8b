// Corrects and rounds the dQ that a key pass has summed. attention/row_sums.cuh has the reason.
#include "attention/flash/box_sums.cuh"

namespace jax_na::attention::flash {

// Returns a key with a large weight. If the forward pass ran on other shards or other kernels, any
// key that the query sees must do.
__device__ __forceinline__ int heavy_key(const Inputs& inputs, const QuerySums& sums,
                                         const OwnBox& own, int half) {
  const int key = int(read_for(inputs, sums.heavy_keys, own.head, own.rows, half)) - 1;
  int2 window = {0, sums.keys};
  if (sums.windows) window = __ldg(sums.windows + min(own.query[half], sums.queries - 1));
  return window.x <= key && key < window.y ? key : window.y - 1;
}

extern "C" __global__ __launch_bounds__(128) void jax_na_flash_query_results(
    const __grid_constant__ Inputs inputs, const __grid_constant__ QueryGradientArrays arrays,
    const __grid_constant__ QuerySums sums) {
  const OwnBox own(inputs, sums);
  Accumulator<kDim> d_query;
  const float2 totals =
      static_cast<const BoxSums<kDim>*>(sums.sums)[own.number].read(warp_index(), d_query);
  float shift[2], delta[2];
  RowSummary rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto known =
        own.rows.inside[half] ? own.statistics(inputs, arrays, half) : QueryStatistics{};
    shift[half] = known.shift, delta[half] = known.delta;
    const uint32_t key = own.item * sums.keys + heavy_key(inputs, sums, own, half);
    rows[half] = {half ? totals.y : totals.x, 0, 1, key};
    if (shift[half] == kMaskedRowShift) d_query.clear(half), rows[half].weight = 0;
  }
  const int copy = own.item / sums.batch, kv_head = own.head / (inputs.heads / inputs.kv_heads);
  balance_rows(d_query, delta, shift, RowSums<Element>(rows), false, inputs, arrays, copy, own.head,
               own.rows, [&](uint32_t token) { return place_in(inputs.key, token, kv_head); });
  const float scale = Score<Element, false>(inputs.score, copy, own.head).scale();
  store_rows<Element>(d_query, {scale, scale}, arrays.d_query, own.head, own.rows);
}

}  // namespace jax_na::attention::flash
