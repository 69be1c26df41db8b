// The first backward pass over lists: dQ, and the statistics of each query.
//
// It sums the weights and delta anew, in float32. The rounded output and log-sum-exp would leave
// the logits' gradients a sum that the keys' common part multiplies.
#include "attention/lists/rows.cuh"

namespace jax_na::attention::lists {

extern "C" __global__ __launch_bounds__(kThreads, kResident) void jax_na_lists_query_gradient(
    const __grid_constant__ Rows rows, const __grid_constant__ Lists lists,
    const __grid_constant__ Inputs inputs, const __grid_constant__ Gradients arrays) {
  const Row row(rows);
  const int copy = quotient(row.item, lists.batch_of_copy);
  const ListScore score(inputs.score, copy, row.head);
  const float lse = __ldg(inputs.lse + row.number), shift = lse == -INFINITY ? 0 : lse;
  const ValueFloats d_out =
      ValueFloats::of({arrays.d_out, row.token, int(row.head), lse != -INFINITY});
  float total = weight_of(read_sink(inputs, copy, row.head), shift), delta = 0;
  KeyFloats d_query = {}, mean_key = {};
  for_each_neighbor(lists, inputs, row, score, [&](Neighbors& near) {
    near.logits.for_each([&](float logit, int, int i) {
      const float of_weight = d_out.dot(near.values[i]) * near.kept[i];
      if (logit == -INFINITY) return;
      const float weight = weight_of(logit, shift);
      const float sloped = kCapped ? weight * near.derivative.slope(0, i) : weight;
      total += weight, delta = fmaf(weight, of_weight, delta);
      d_query.add(sloped * of_weight, near.keys[i]), mean_key.add(sloped, near.keys[i]);
    });
  });
  if (!row.exists) return;
  const float inverse = total == 0 ? 0 : 1 / total;
  delta = delta * inverse - (arrays.d_lse && total != 0 ? __ldg(arrays.d_lse + row.number) : 0);
  d_query.add(-delta, mean_key), d_query.scale(inverse * score.scale());
  d_query.store(arrays.d_query, row.token, row.head);
  const uint32_t seed = kDrops ? __ldg(inputs.score.query_seeds + row.number) : 0;
  if (row.leads()) arrays.statistics[row.number] = {shift, inverse, delta, seed};
}

}  // namespace jax_na::attention::lists
