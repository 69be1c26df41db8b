// The forward pass over lists, with a running maximum.
#include "attention/lists/rows.cuh"

namespace jax_na::attention::lists {

extern "C" __global__ __launch_bounds__(kThreads, kResident) void jax_na_lists_forward(
    const __grid_constant__ Rows rows, const __grid_constant__ Lists lists,
    const __grid_constant__ Inputs inputs, const __grid_constant__ ForwardArrays arrays) {
  const Row row(rows);
  const int copy = quotient(row.item, lists.batch_of_copy);
  const float sink = read_sink(inputs, copy, row.head);
  // The maximum starts finite, so that a row without keys gives zeros and not NaN.
  float top = fmaxf(sink, -FLT_MAX), total = sink != -INFINITY;
  ValueFloats out = {};
  for_each_neighbor(
      lists, inputs, row, ListScore(inputs.score, copy, row.head), [&](Neighbors& near) {
        float high = top;
        near.logits.for_each([&](float logit, int, int) { high = fmaxf(high, logit); });
        const float shrink = weight_of(top, high);
        top = high, total *= shrink, out.scale(shrink);
        near.logits.for_each([&](float logit, int, int i) {
          const float weight = weight_of(logit, top);
          total += weight, out.add(weight * near.kept[i], near.values[i]);
        });
      });
  if (!row.exists) return;
  out.scale(total == 0 ? 0 : 1 / total);
  out.store(arrays.out, row.token, row.head);
  if (arrays.remainder.data) {
    out.add(-1, out.rounded());
    out.store(arrays.remainder, row.token, row.head);
  }
  if (!row.leads() || !arrays.lse) return;
  const float rest = logf(total), lse = top + rest;
  arrays.lse[row.number] = lse;
  if (arrays.lse_remainder) arrays.lse_remainder[row.number] = total == 0 ? 0 : top - lse + rest;
}

}  // namespace jax_na::attention::lists
