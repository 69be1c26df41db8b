// The tangent pass: the tangents of the output and the log-sum-exp, both of which are known.
#include "attention/flash/pairs.cuh"
#include "attention/tangent_sums.cuh"

namespace jax_na::attention::flash {

static_assert(kStrips == 1 && kSlices == 1 && kValueDim == kDim);

__device__ __forceinline__ bool push_forward(const Call& call, const Tile& tile, Attempt attempt,
                                             Pipeline& pipeline) {
  Pairs pairs(call, tile, attempt, pipeline.warp);
  Strips<Normalizer[2]> normalizer;
  const bool has_huge = pairs.read_normalizers(normalizer);
  Strips<Scores> weights, changes;
  Strips<Sums<kDim>> sum = {};
  TangentSums<Element> sums;
  const uint32_t rows = pipeline.wait_for_rows();
  const Rows<kQuery> queries(rows, pipeline.warp);
  const Rows<kQuery + 1> t_queries(rows, pipeline.warp);
  const auto start = [&](const Stage& stage) {
    queries.start_dots(weights, pairs.columns(stage, kKey), stage.first);
    t_queries.start_dots(changes, pairs.columns(stage, kKey), stage.first);
    queries.start_dots(changes, pairs.columns(stage, kTangent + kKey), stage.first, true);
  };
  for_each_part(pipeline, pairs, start, [&](const Stage& stage) {
    pipeline.wait<2>();
    pin(weights);
    const Chain chain = pairs.to_weights(
        0, stage, weights[0], pairs.bias(0, stage),
        [&](int, int i) { return normalizer[0][i / 2]; }, has_huge);
    pairs.hide(weights, stage, 0);
    pipeline.wait<0>();
    pin(changes);
    pipeline.release_early(stage);
    pairs.score.to_tangents(changes[0], chain.cap, pairs.bias(0, stage, 1));
    chain.through_function(changes[0]);
    if (kModifies)
      changes[0].for_each([&](float& x, int n, int i) { x += chain.function.changes.at[n][i]; });
    sums.weigh(changes[0], weights[0]);
    const Strips<Weights> of_values = {pairs.round_and_drop(0, changes[0], stage)};
    const Strips<Weights> of_tangents = {pairs.round_and_drop(0, weights[0], stage)};
    pipeline.wait_for_values(stage);
    start_sums(sum, of_values, pairs.columns(stage, kValue), stage.first);
    start_sums(sum, of_tangents, pairs.columns(stage, kTangent + kValue), stage.first);
    sums.add<!kHopper>(round_to<Element>(changes[0]));
  });
  pin(sum);
  pipeline.release_rows();

  RowTokens own = pairs.strip(0).tokens();
  if (Terms::kDrops) sum[0].scale({pairs.kept_factor(), pairs.kept_factor()});
  const bool fails = screen(own, attempt, [&](int half) { return is_finite<kDim>(sum[0], half); });
  sums.store(sum[0], {normalizer[0][0].shift_in_base_2(), normalizer[0][1].shift_in_base_2()},
             call.inputs, call.arrays, pairs.strip(0).copy(), tile.head, own);
  return fails;
}

extern "C" __global__ __launch_bounds__(kThreads, kResident) void jax_na_flash_tangent(
    const __grid_constant__ Call call) {
  run_pass(call, [&](const Tile& tile, Attempt attempt, Pipeline& pipeline) {
    return push_forward(call, tile, attempt, pipeline);
  });
}

}  // namespace jax_na::attention::flash
