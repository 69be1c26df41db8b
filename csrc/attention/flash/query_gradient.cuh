// The first backward pass: dQ, and the statistics of each query.
#include "attention/flash/pairs.cuh"

namespace jax_na::attention::flash {

constexpr uint32_t kAdditionalKey = 1u << 31;  // marks a token in RowSums
constexpr int kChannels = kDim / kSlices;
// Narrow heads leave the tensor cores time to add up the rounded gradients.
constexpr bool kTotalsByProducts = kOnesBytes > 0;

template <typename Totals>
__device__ __forceinline__ void add_totals(Totals& totals, const Strips<Weights>& x) {
  if constexpr (kTotalsByProducts) start_totals(totals[0], x[0], ones());
}

__device__ __forceinline__ bool backpropagate(const Call& call, const Tile& tile, Attempt attempt,
                                              Pipeline& pipeline) {
  const Inputs& inputs = call.inputs;
  Pairs pairs(call, tile, attempt, pipeline.warp);
  Strips<float[2]> delta;
  Strips<Normalizer[2]> normalizer;
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i)
    delta[i / 2][i % 2] = find_delta<Element, kValueDim>(inputs, call.arrays, tile.head,
                                                         pairs.strip(i / 2).tokens(), i % 2);
  const bool has_huge = pairs.read_normalizers(normalizer);
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    if (normalizer[i / 2][i % 2].sees_nothing()) delta[i / 2][i % 2] = 0;
  }

  Strips<Scores> weights, gradient;
  Strips<Sums<kChannels>> d_query = {};
  Strips<RowSums<Element, kModifies>> sums;
  Strips<Accumulator<8>> totals = {};
  const Dots<> dots(pipeline.wait_for_rows(), pipeline.warp);
  const int unit = first_unit<kChannels>();
  const auto start = [&](const Stage& stage) {
    dots.start(weights, gradient, pipeline, pairs, stage);
  };
  for_each_part(pipeline, pairs, start, [&](const Stage& stage) {
    Strips<Chain> chain;
    dots.wait_for_first(weights, gradient, pipeline);
    if (kCapped && pairs.is_careful) pairs.hide(weights, stage, 0);
    for_each_strip([&](int s) {
      chain[s] = pairs.to_weights(
          s, stage, weights[s], pairs.bias(s, stage),
          [&](int, int i) { return normalizer[s][i / 2]; }, has_huge);
    });
    pairs.hide(weights, stage, 0);
    for_each_strip([&](int s) {
      sums[s].heavy.find(weights[s], [&](int column) {
        const Box& box = stage.extras().box;
        const uint32_t token = box.token(call, tile, pairs.strip(s).item(), stage.first + column);
        return token | box.is_additional() * kAdditionalKey;
      });
    });
    pipeline.wait<0>();
    pin(gradient);
    pipeline.release_early(stage);
    if (pairs.is_careful) pairs.hide(gradient, stage, 0);
    Strips<Weights> of_products;
    for_each_strip([&](int s) {
      pairs.drop(s, gradient[s], stage);
      to_logit_gradients(
          gradient[s], weights[s], [&](int, int i) { return -delta[s][i / 2]; },
          pairs.kept_factor());
    });
    pairs.accumulate(stage, chain, gradient);
    for_each_strip([&](int s) {
      sums[s].add_saturated(weights[s], gradient[s], chain[s].cap, chain[s].function.slopes);
      chain[s].through_function(gradient[s]);
      chain[s].cap.apply(gradient[s]);
      of_products[s] = round_to<Element>(gradient[s]);
    });
    start_sums(d_query, of_products, pairs.columns(stage, kKey), stage.first, unit);
    if (kTotalsByProducts) return add_totals(totals, of_products);
    for_each_strip([&](int s) { sums[s].add<!kHopper>(of_products[s]); });
  });
  if (kTotalsByProducts) pin(totals), sums[0].add_totals(totals[0]);
  pin(d_query);
  pipeline.release_rows();
  pairs.close();

  bool fails = false;
  for_each_strip([&](int s) {
    // A query that sees no key may hold anything.
    if (normalizer[s][0].sees_nothing()) d_query[s].clear(0);
    if (normalizer[s][1].sees_nothing()) d_query[s].clear(1);
    const float shift[2] = {normalizer[s][0].shift_in_base_2(), normalizer[s][1].shift_in_base_2()};
    RowTokens own = pairs.strip(s).tokens();
    fails |= screen(own, attempt, [&](int half) { return is_finite<kChannels>(d_query[s], half); });
    const auto locate = [&](uint32_t token) {
      const Vectors& keys =
          kAdditional && token >= kAdditionalKey ? inputs.additional.key : inputs.key;
      return place_in(keys, token & ~kAdditionalKey, quotient(tile.head, call.schedule.members));
    };
    balance_rows(d_query[s], delta[s], shift, sums[s], kCapped || kModifies, inputs, call.arrays,
                 pairs.strip(s).copy(), tile.head, own, locate, unit);
    const float scale = pairs.score.scale();
    store_rows<Element>(d_query[s], {scale, scale}, from_unit(call.arrays.d_query, unit, tile.head),
                        tile.head, own);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!own.inside[half] || lane_index() % 4) continue;
      QueryStatistics found = to_statistics(shift[half], delta[s][half]);
      if (Terms::kDrops && inputs.score.query_seeds) {  // for a key pass of the patch kernels
        const uint32_t index = own.token[half] * inputs.heads + tile.head;
        found.rest_of_delta = __uint_as_float(__ldg(inputs.score.query_seeds + index));
      }
      call.arrays.statistics[uint32_t(tile.head) * inputs.query_tokens + own.token[half]] = found;
    }
  });
  return fails;
}

extern "C" __global__ __launch_bounds__(kThreads, kResident) void jax_na_flash_query_gradient(
    const __grid_constant__ Call call) {
  run_pass(call, [&](const Tile& tile, Attempt attempt, Pipeline& pipeline) {
    return backpropagate(call, tile, attempt, pipeline);
  });
}

}  // namespace jax_na::attention::flash
